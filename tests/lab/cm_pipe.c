/* Carries a scripted peer's messages over rdma_cm, as perftest does under -z.
 *
 *   cm_pipe connect|listen ADDRESS PORT
 *
 * Each order on stdin is two bytes of length and that many bytes to send, or a length of zero to receive. A received
 * message goes to stdout in the same form. A listener first writes one byte, once it listens.
 */
#include <rdma/rdma_verbs.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MUST(condition) do { if (!(condition)) { perror(#condition); exit(1); } } while (0)
enum { ROOM = 320 };

int main(int argc, char **argv)
{
    MUST(argc == 4);
    int listens = !strcmp(argv[1], "listen");
    struct rdma_addrinfo hints = {.ai_flags = listens ? RAI_PASSIVE : 0, .ai_port_space = RDMA_PS_TCP}, *place;
    struct ibv_qp_init_attr queues = {.cap = {2, 2, 1, 1}, .sq_sig_all = 1};
    struct rdma_cm_id *id;
    MUST(!rdma_getaddrinfo(argv[2], argv[3], &hints, &place) && !rdma_create_ep(&id, place, NULL, &queues));
    if (listens)
        MUST(!rdma_listen(id, 0) && putchar('.') && !fflush(stdout) && !rdma_get_request(id, &id));

    static char in[ROOM], out[ROOM];
    struct ibv_mr *in_mr = rdma_reg_msgs(id, in, ROOM), *out_mr = rdma_reg_msgs(id, out, ROOM);
    MUST(in_mr && out_mr && !rdma_post_recv(id, NULL, in, ROOM, in_mr));
    MUST(!(listens ? rdma_accept(id, NULL) : rdma_connect(id, NULL)));

    struct ibv_wc done;
    for (uint16_t len; fread(&len, sizeof len, 1, stdin);) {
        if (len) {
            MUST(len <= ROOM && fread(out, len, 1, stdin) && !rdma_post_send(id, NULL, out, len, out_mr, 0));
            MUST(rdma_get_send_comp(id, &done) == 1 && done.status == IBV_WC_SUCCESS);
            continue;
        }
        MUST(rdma_get_recv_comp(id, &done) == 1 && done.status == IBV_WC_SUCCESS);
        len = done.byte_len;
        MUST(fwrite(&len, sizeof len, 1, stdout) && fwrite(in, len, 1, stdout) && !fflush(stdout));
        MUST(!rdma_post_recv(id, NULL, in, ROOM, in_mr));
    }
    return rdma_disconnect(id) != 0;
}
