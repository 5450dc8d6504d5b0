//! Guests of a few instructions, which end in every way that a guest can.

use std::process::Stdio;

use crate::common::Vm;

const SAY_HI: &str = "mov dx, 0x3F8; mov al, 'h'; out dx, al; mov al, 'i'; out dx, al";
const POWER_OFF: &str = "mov dx, 0x600; mov al, 0x34; out dx, al";

pub fn vm(instructions: &str) -> Vm {
    Vm::new().assembled(instructions)
}

#[test]
fn the_serial_port_is_stdout() {
    assert_eq!(vm(&format!("{SAY_HI}; {POWER_OFF}")).boot().success(), "hi");
}

#[test]
fn a_triple_fault_and_a_halt_for_ever_are_crashes() {
    for (instructions, cause) in [
        ("nop; ud2", "a triple fault at 0x500001 shut its processor down"),
        ("mov ecx, 0x12345; rdmsr", "a triple fault at 0x500005 shut its processor down"),
        ("cli; hlt", "its processor halted with interrupts off at 0x500002"),
    ] {
        let output = vm(instructions).boot().expect_status(123);
        assert_eq!(output.stderr, format!("ptvmm: the guest crashed: {cause}\n"));
    }
}

#[test]
fn a_second_processor_starts_in_real_mode_and_the_guest_hangs_only_with_both() {
    // Copies `second` to page 8, and sends INIT and a start-up IPI through the xAPIC.
    let start = |second: &str| {
        let instructions = format!(
            "mov esi, offset 1f; mov edi, 0x8000; mov ecx, 256; rep movsb; mov ebx, 0xFEE00300; \
             mov dword ptr [rbx], 0xC4500; mov dword ptr [rbx], 0xC4608; cli; hlt; .code16; 1: {second}"
        );
        vm(&instructions).arg("--cpus=2").boot()
    };
    assert_eq!(start(&format!("{SAY_HI}; {POWER_OFF}")).success(), "hi");
    let output = start(&format!("{SAY_HI}; hlt")).expect_status(123);
    assert!(
        output.stdout == "hi" && output.stderr.contains("halted with interrupts off"),
        "{output:?}"
    );
    let output = vm("cli; hlt").arg("--cpus=3").boot().expect_status(123);
    assert!(output.stderr.contains("halted with interrupts off"), "{output:?}");
}

#[test]
fn a_guest_that_spins_or_sleeps_times_out_and_its_output_is_kept() {
    for end in ["jmp .", "sti; hlt"] {
        let output = vm(&format!("{SAY_HI}; {end}")).time_limit(1).boot().expect_status(124);
        assert_eq!(output.stdout, "hi");
    }
}

#[test]
fn a_guest_times_out_although_nobody_reads_its_output() {
    let vm = vm(&format!("{SAY_HI}; jmp _start")).time_limit(1);
    let mut child = vm.command(&[]).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    assert_eq!(child.wait().unwrap().code(), Some(124));
}

#[test]
fn every_port_and_device_address_can_be_accessed() {
    let ports = "mov edx, 0xFFFF; 1: in eax, dx; xor eax, eax; out dx, eax; dec edx; jns 1b";
    let page = |address: u32| {
        format!(
            "mov edi, {address}; mov ecx, 4096; 1: not byte ptr [rdi + rcx]; \
             not dword ptr [rdi + rcx]; not qword ptr [rdi + rcx]; dec rcx; jns 1b"
        )
    };
    let pages = [0xC000_0000, 0xFEC0_0000, 0xFEE0_0000].map(page).join("; ");
    vm(&format!("{ports}; {pages}; {POWER_OFF}")).boot().success();
}

#[test]
fn a_console_file_that_takes_no_more_is_a_failure() {
    let vm = vm(&format!("{SAY_HI}; {POWER_OFF}")).arg("--console=/dev/full");
    let stderr = vm.boot().expect_status(125).stderr;
    assert!(stderr.contains("cannot write the console to \"/dev/full\""), "{stderr}");
}
