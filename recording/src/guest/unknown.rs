//! What could not be learnt of a guest's kernel, in words for its user.

use x86::VcpuState;

use super::linux::start_of_image;
use super::{Linux, Ram};

const NO_SYMBOLS: &str = "its symbols were not found, so neither functions nor tasks have names; \
                          it needs CONFIG_KALLSYMS, or a newer ptvmm";
const NO_BTF: &str = "its BTF was not found, so processes are named by CR3, and user code and \
                      modules have no symbols; it needs CONFIG_DEBUG_INFO_BTF and CONFIG_KALLSYMS_ALL";

/// One sentence for each lack. A guest with nothing in Linux's place is no Linux, and lacks nothing.
pub fn describe(linux: Option<&Linux>, ram: &dyn Ram, state: &VcpuState) -> Vec<String> {
    let lacks = match linux {
        None => start_of_image(ram, state).map(|_| NO_SYMBOLS.into()).into_iter().collect(),
        Some(linux) if linux.page_size.is_none() => vec![NO_BTF.into()],
        Some(linux) => lacks_of(linux),
    };
    lacks.into_iter().map(|lack| format!("the guest's kernel: {lack}")).collect()
}

fn lacks_of(linux: &Linux) -> Vec<String> {
    let has = |name| linux.symbol(name).is_some();
    let first_task = linux.symbol("init_task").and_then(|it| linux.task_name(it));
    let has_tasks = linux.current_task_slot(0).is_some()
        && first_task.is_some_and(|name| name.starts_with(b"swapper"));
    let checks = [
        (has_tasks, "its tasks cannot be read, so processes are named by CR3"),
        (has("__switch_to"), "it has no __switch_to, so switches of task are stamped late"),
        (linux.vdso().is_some(), "its vDSO was not found, so that code has no symbols"),
        (
            linux.orc.is_some() || !has("__start_orc_unwind"),
            "its ORC tables cannot be read, so samples have no stacks",
        ),
    ];
    let failed = checks.into_iter().filter(|it| !it.0).map(|it| it.1.into());
    let members = linux.missing_members();
    let members = (!members.is_empty()).then(|| {
        format!("its BTF lacks {}, so some code may have no file or symbols", members.join(", "))
    });
    failed.chain(members).collect()
}
