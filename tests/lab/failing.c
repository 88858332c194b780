/* Makes one call of a stand-in NIC fail. Preload it ahead of that NIC, which must be linked with
 * -Wl,-Bsymbolic, or the NIC's calls to itself would fail too.
 *
 *   cc -O2 -shared -fPIC -o failing.so failing.c
 *   FAILING_CALL=ibv_modify_qp FAILING_TURN=3 LD_PRELOAD="./failing.so ./refnic.so" rdmascope run write-bw
 *
 *   FAILING_CALL   the function that fails; without it, the name of each call goes to standard error
 *   FAILING_TURN   which of its calls fails, from 1
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <infiniband/efadv.h>
#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#undef ibv_query_port

static int fails(const char *name)
{
	static int calls;
	const char *chosen = getenv("FAILING_CALL");
	if (!chosen)
		return fprintf(stderr, "calling: %s\n", name), 0;
	if (strcmp(name, chosen) || __atomic_add_fetch(&calls, 1, __ATOMIC_RELAXED) != atoi(getenv("FAILING_TURN")))
		return 0;
	return errno = ENOMEM;
}

#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define EXPORTED(type, failure, name, parameters, arguments) \
	type name parameters { return fails(#name) ? failure : NEXT(name) arguments; }
/* A verb that is reached through the context's table. */
#define TABLED(type, failure, name, parameters, arguments) \
	static type(*real_##name) parameters;              \
	static type own_##name parameters { return fails(#name) ? failure : real_##name arguments; }
#define REPLACE(table, name)                                                    \
	if ((table)->name) {                                                    \
		__atomic_store_n(&real_##name, (table)->name, __ATOMIC_RELAXED); \
		(table)->name = own_##name;                                     \
	}

typedef struct ibv_context *context;

EXPORTED(struct ibv_device **, NULL, ibv_get_device_list, (int *a), (a))
EXPORTED(int, ENOMEM, ibv_query_device, (context a, struct ibv_device_attr *b), (a, b))
EXPORTED(int, ENOMEM, ibv_query_port, (context a, uint8_t b, struct _compat_ibv_port_attr *c), (a, b, c))
EXPORTED(int, ENOMEM, _ibv_query_gid_ex, (context a, uint32_t b, uint32_t c, struct ibv_gid_entry *d, uint32_t e, size_t f), (a, b, c, d, e, f))
EXPORTED(int, -1, ibv_query_pkey, (context a, uint8_t b, int c, __be16 *d), (a, b, c, d))
EXPORTED(struct ibv_pd *, NULL, ibv_alloc_pd, (context a), (a))
EXPORTED(struct ibv_mr *, NULL, ibv_reg_mr_iova2, (struct ibv_pd *a, void *b, size_t c, uint64_t d, unsigned e), (a, b, c, d, e))
EXPORTED(struct ibv_mr *, NULL, ibv_reg_dmabuf_mr, (struct ibv_pd *a, uint64_t b, size_t c, uint64_t d, int e, int f), (a, b, c, d, e, f))
EXPORTED(struct ibv_cq *, NULL, ibv_create_cq, (context a, int b, void *c, struct ibv_comp_channel *d, int e), (a, b, c, d, e))
EXPORTED(struct ibv_qp *, NULL, ibv_create_qp, (struct ibv_pd *a, struct ibv_qp_init_attr *b), (a, b))
EXPORTED(struct ibv_srq *, NULL, ibv_create_srq, (struct ibv_pd *a, struct ibv_srq_init_attr *b), (a, b))
EXPORTED(int, ENOMEM, ibv_modify_qp, (struct ibv_qp *a, struct ibv_qp_attr *b, int c), (a, b, c))
EXPORTED(int, ENOMEM, ibv_query_qp, (struct ibv_qp *a, struct ibv_qp_attr *b, int c, struct ibv_qp_init_attr *d), (a, b, c, d))
EXPORTED(struct ibv_ah *, NULL, ibv_create_ah, (struct ibv_pd *a, struct ibv_ah_attr *b), (a, b))
EXPORTED(int, ENOMEM, ibv_attach_mcast, (struct ibv_qp *a, const union ibv_gid *b, uint16_t c), (a, b, c))
EXPORTED(struct ibv_qp *, NULL, mlx5dv_create_qp, (context a, struct ibv_qp_init_attr_ex *b, struct mlx5dv_qp_init_attr *c), (a, b, c))
EXPORTED(struct mlx5dv_mkey *, NULL, mlx5dv_create_mkey, (struct mlx5dv_mkey_init_attr *a), (a))
EXPORTED(struct mlx5dv_dek *, NULL, mlx5dv_dek_create, (context a, struct mlx5dv_dek_init_attr *b), (a, b))
EXPORTED(struct ibv_qp *, NULL, efadv_create_qp_ex, (context a, struct ibv_qp_init_attr_ex *b, struct efadv_qp_init_attr *c, uint32_t d), (a, b, c, d))
EXPORTED(int, ENOMEM, efadv_query_device, (context a, struct efadv_device_attr *b, uint32_t c), (a, b, c))

TABLED(int, ENOMEM, post_recv, (struct ibv_qp *a, struct ibv_recv_wr *b, struct ibv_recv_wr **c), (a, b, c))
TABLED(int, ENOMEM, post_srq_recv, (struct ibv_srq *a, struct ibv_recv_wr *b, struct ibv_recv_wr **c), (a, b, c))
TABLED(int, ENOMEM, query_port, (context a, uint8_t b, struct ibv_port_attr *c, size_t d), (a, b, c, d))
TABLED(int, ENOMEM, query_device_ex, (context a, const struct ibv_query_device_ex_input *b, struct ibv_device_attr_ex *c, size_t d), (a, b, c, d))
TABLED(struct ibv_mr *, NULL, alloc_null_mr, (struct ibv_pd *a), (a))
TABLED(struct ibv_qp *, NULL, create_qp_ex, (context a, struct ibv_qp_init_attr_ex *b), (a, b))
TABLED(struct ibv_srq *, NULL, create_srq_ex, (context a, struct ibv_srq_init_attr_ex *b), (a, b))
TABLED(int, ENOMEM, get_srq_num, (struct ibv_srq *a, uint32_t *b), (a, b))
TABLED(struct ibv_xrcd *, NULL, open_xrcd, (context a, struct ibv_xrcd_init_attr *b), (a, b))
TABLED(struct ibv_flow *, NULL, ibv_create_flow, (struct ibv_qp *a, struct ibv_flow_attr *b), (a, b))
TABLED(struct ibv_wq *, NULL, create_wq, (context a, struct ibv_wq_init_attr *b), (a, b))
TABLED(int, ENOMEM, modify_wq, (struct ibv_wq *a, struct ibv_wq_attr *b), (a, b))
TABLED(struct ibv_rwq_ind_table *, NULL, create_rwq_ind_table, (context a, struct ibv_rwq_ind_table_init_attr *b), (a, b))
TABLED(int, ENOMEM, modify_qp_rate_limit, (struct ibv_qp *a, struct ibv_qp_rate_limit_attr *b), (a, b))

static context with_own_tables(context opened)
{
	if (!opened)
		return NULL;
	REPLACE(&opened->ops, post_recv)
	REPLACE(&opened->ops, post_srq_recv)
	struct verbs_context *verbs = verbs_get_ctx(opened);
	if (!verbs)
		return opened;
	REPLACE(verbs, query_port)
	REPLACE(verbs, query_device_ex)
	REPLACE(verbs, alloc_null_mr)
	REPLACE(verbs, create_qp_ex)
	REPLACE(verbs, create_srq_ex)
	REPLACE(verbs, get_srq_num)
	REPLACE(verbs, open_xrcd)
	REPLACE(verbs, ibv_create_flow)
	REPLACE(verbs, create_wq)
	REPLACE(verbs, modify_wq)
	REPLACE(verbs, create_rwq_ind_table)
	REPLACE(verbs, modify_qp_rate_limit)
	return opened;
}

context ibv_open_device(struct ibv_device *device)
{
	return fails(__func__) ? NULL : with_own_tables(NEXT(ibv_open_device)(device));
}

context mlx5dv_open_device(struct ibv_device *device, struct mlx5dv_context_attr *attr)
{
	return fails(__func__) ? NULL : with_own_tables(NEXT(mlx5dv_open_device)(device, attr));
}
