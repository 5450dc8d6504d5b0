//! What could not be learnt of a guest's kernel, in words for its user.

use x86::VcpuState;

use crate::linux::start_of_image;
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

/// One sentence for each lack. A guest with nothing in Linux's place is no Linux, and lacks nothing.
pub fn describe(linux: Option<&Linux>, ram: &dyn Ram, state: &VcpuState) -> Vec<String> {
    let lacks = match linux {
        None => start_of_image(ram, state).map(|_| NO_SYMBOLS.into()).into_iter().collect(),
        Some(linux) => lacks_of(linux),
    };
    lacks.into_iter().map(|lack| format!("the guest's kernel: {lack}")).collect()
}

/// What follows from the lack of BTF is not said again.
fn lacks_of(linux: &Linux) -> Vec<String> {
    let has_btf = linux.page_size.is_some();
    let first_task = linux.symbol("init_task").and_then(|it| linux.task_name(it));
    let has_tasks = linux.current_task_slot(0).is_some()
        && first_task.is_some_and(|name| name.starts_with(b"swapper"));
    let checks = [
        (!has_btf, NO_BTF),
        (has_btf && !has_tasks, NO_TASKS),
        (has_btf && linux.vdso().is_none(), NO_VDSO),
        (linux.symbol("__switch_to").is_none(), NO_SWITCH),
        (linux.orc.is_none() && !linux.has_frame_pointers(), NO_STACKS),
    ];
    let lacks = checks.into_iter().filter(|it| it.0).map(|it| it.1.into());
    let members = Some(linux.missing_members()).filter(|it| has_btf && !it.is_empty());
    let members = members.map(|it| {
        format!("its BTF lacks {}, so some code may have no file or symbols", it.join(", "))
    });
    lacks.chain(members).collect()
}
