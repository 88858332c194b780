//! rdma-sys writes several structures by hand, and we write a few constants. The C compiler checks them here.

use std::{
    io::Write,
    mem::offset_of,
    process::{Command, Stdio},
};

use rdma_sys::*;

use super::sender::Operation;

#[test]
fn hand_written_declarations_match_the_c_headers() {
    let mut facts: Vec<(String, usize)> = Vec::new();
    macro_rules! layout {
        ($name:ident: $($field:ident $(= $c:literal)?),*) => {
            facts.push((format!("sizeof(struct {})", stringify!($name)), size_of::<$name>()));
            $(facts.push((
                format!("offsetof(struct {}, {})", stringify!($name), [$($c,)? stringify!($field)][0]),
                offset_of!($name, $field),
            ));)*
        };
    }
    layout!(ibv_send_wr: next, sg_list, num_sge, opcode, send_flags, imm_data_invalidated_rkey_union = "imm_data", wr);
    layout!(ibv_wc: status, vendor_err, byte_len, imm_data_invalidated_rkey_union = "imm_data", qp_num);
    layout!(ibv_global_route: flow_label, sgid_index, hop_limit, traffic_class);
    layout!(ibv_ah_attr: dlid, sl, is_global, port_num);
    layout!(ibv_qp_attr: ah_attr, pkey_index, max_rd_atomic, min_rnr_timer, port_num, timeout, rnr_retry);
    layout!(ibv_async_event: event_type);
    layout!(rdma_cm_id: verbs, port_num);
    layout!(rdma_ud_param: ah_attr, qp_num);
    layout!(verbs_context: query_port, create_cq_ex, create_qp_ex, alloc_td, sz, context);
    let capability = |operation: Operation| operation.capability().0 as usize;
    let constants = [
        ("offsetof(struct rdma_cm_event, param)", offset_of!(rdma_cm_event, param)),
        ("offsetof(struct ibv_send_wr, wr.atomic.rkey)", offset_of!(ibv_send_wr, wr) + offset_of!(atomic_t, rkey)),
        ("IBV_ACCESS_RELAXED_ORDERING", super::domain::RELAXED_ORDERING as usize),
        ("IBV_QPF_GRH_REQUIRED", super::device::GRH_REQUIRED.into()),
        ("RDMA_UDP_QKEY", super::cm::QKEY as usize),
        ("IBV_QP_EX_WITH_RDMA_WRITE", capability(Operation::Write)),
        ("IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM", capability(Operation::WriteWithImmediate)),
        ("IBV_QP_EX_WITH_RDMA_READ", capability(Operation::Read)),
        ("IBV_QP_EX_WITH_SEND", capability(Operation::Send)),
        ("IBV_QP_EX_WITH_SEND_WITH_IMM", capability(Operation::SendWithImmediate)),
        ("IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD", capability(Operation::FetchAndAdd)),
        ("IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP", capability(Operation::CompareAndSwap)),
    ];
    facts.extend(constants.map(|(name, value)| (name.to_owned(), value)));

    let mut compiler = Command::new("cc").args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).spawn().unwrap();
    let mut source = compiler.stdin.take().unwrap();
    writeln!(source, "#include <rdma/rdma_cma.h>").unwrap();
    for (expression, value) in facts {
        writeln!(source, "_Static_assert({expression} == {value}, \"{expression}\");").unwrap();
    }
    drop(source);
    assert!(compiler.wait().unwrap().success());
}
