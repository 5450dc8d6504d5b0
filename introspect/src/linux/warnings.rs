//! Warnings for the user about what could not be read from the guest's kernel.

use x86::VcpuState;

use super::find_image_start;
use crate::{Linux, Ram};

const NO_SYMBOLS: &str = "its symbols were not found, so neither functions nor tasks have names; \
                          it needs CONFIG_KALLSYMS, or a newer ptvmm";
const NO_BTF: &str = "its BTF was not found, so processes are named by CR3, and user code and \
                      modules have no symbols; it needs CONFIG_DEBUG_INFO_BTF and CONFIG_KALLSYMS_ALL";
const NO_TASKS: &str = "its tasks cannot be read, so processes are named by CR3; \
                        it needs CONFIG_KALLSYMS_ALL and CONFIG_SMP, or a newer ptvmm";
const NO_STACKS: &str = "neither ORC tables nor frame pointers were found, so samples have no stacks; \
                         it needs CONFIG_UNWINDER_ORC, or a newer ptvmm";
const NO_SWITCH: &str = "it has no __switch_to, so switches of task are stamped late";
const NO_VDSO: &str = "its vDSO was not found, so that code has no symbols";

/// One warning for each missing feature. A guest that maps nothing at Linux's addresses is not
/// Linux, and gets none.
pub fn kernel_warnings(linux: Option<&Linux>, ram: &dyn Ram, state: &VcpuState) -> Vec<String> {
    let warnings = match linux {
        None => find_image_start(ram, state).map(|_| NO_SYMBOLS.into()).into_iter().collect(),
        Some(linux) => missing_features(linux),
    };
    warnings.into_iter().map(|warning| format!("the guest's kernel: {warning}")).collect()
}

/// Without BTF, the warnings that merely follow from that are left out.
fn missing_features(linux: &Linux) -> Vec<String> {
    let has_btf = linux.struct_page_size.is_some();
    let first_task = linux.symbol("init_task").and_then(|it| linux.read_comm(it));
    let has_tasks = linux.current_task_slot(0).is_some()
        && first_task.is_some_and(|name| name.starts_with(b"swapper"));
    let checks = [
        (!has_btf, NO_BTF),
        (has_btf && !has_tasks, NO_TASKS),
        (has_btf && linux.vdso().is_none(), NO_VDSO),
        (linux.symbol("__switch_to").is_none(), NO_SWITCH),
        (linux.orc.is_none() && !linux.has_frame_pointers(), NO_STACKS),
    ];
    let warnings = checks.into_iter().filter(|it| it.0).map(|it| it.1.into());
    let members = Some(linux.missing_members()).filter(|it| has_btf && !it.is_empty());
    let members = members.map(|it| {
        format!("its BTF lacks {}, so some code may have no file or symbols", it.join(", "))
    });
    warnings.chain(members).collect()
}
