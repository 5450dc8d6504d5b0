//! COM1, a 16550.

use std::cell::Cell;
use std::io::{ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use vm_superio::Trigger;
use vm_superio::serial::{NoEvents, Serial, SerialState};

use super::IrqLine;
use super::console::{Console, TxMode};
use super::console_client::ConsoleClient;

pub const FIRST_PORT: u16 = 0x3F8;
pub const LAST_PORT: u16 = 0x3FF;
pub const PIN: u8 = 4;

const DATA: u8 = 0;
const MODEM_CONTROL: u8 = 4;
const REQUEST_TO_SEND: u8 = 1 << 1;
const OUT2: u8 = 1 << 3;
const NO_INTERRUPT: u8 = 1 << 0;

/// How soon a client sees the guest's output.
const CLIENT_PERIOD: Duration = Duration::from_millis(10);

/// What a client has typed beyond this, and the guest has not taken, is dropped.
const MAX_TYPED: usize = 1 << 20;

pub struct SerialPort {
    inner: Mutex<Inner>,
    /// Wakes a waiting [`receive`](Self::receive).
    can_receive: Condvar,
}

/// As on a PC, OUT2 connects the UART's interrupt to its pin.
///
/// Linux probes the UART before it sets OUT2. If another CPU took the probe's interrupt, Linux would
/// distrust the UART, and send programs' output from a timer, in the way that marks kernel messages.
struct Out2Gate {
    pin: IrqLine,
    is_open: Cell<bool>,
}

impl Trigger for Out2Gate {
    type E = <IrqLine as Trigger>::E;

    fn trigger(&self) -> Result<(), Self::E> {
        if self.is_open.get() { self.pin.trigger() } else { Ok(()) }
    }
}

type Uart = Serial<Out2Gate, NoEvents, Vec<u8>>;

/// Fails if `state` has more input than a FIFO holds.
fn uart_in(state: &SerialState, pin: &IrqLine) -> Option<Uart> {
    let gate = Out2Gate { pin: pin.clone(), is_open: Cell::new(state.modem_control & OUT2 != 0) };
    Serial::from_state(state, gate, NoEvents, Vec::new()).ok()
}

struct Inner {
    uart: Uart,
    console: Console,
    client: ConsoleClient,
    input_waits: bool,
}

impl Inner {
    /// Linux empties the FIFO as it opens the port, and raises RTS only afterwards. So what is
    /// typed during the boot is kept.
    fn can_receive(&self) -> bool {
        let state = self.uart.state();
        state.modem_control & REQUEST_TO_SEND != 0
            && state.interrupt_enable != 0
            && state.in_buffer.is_empty()
    }

    fn follow_out2(&self) {
        let (state, gate) = (self.uart.state(), self.uart.interrupt_evt());
        let was_open = gate.is_open.replace(state.modem_control & OUT2 != 0);
        if !was_open
            && state.interrupt_enable != 0
            && state.interrupt_identification & NO_INTERRUPT == 0
        {
            _ = gate.trigger();
        }
    }
}

impl SerialPort {
    pub fn new(pin: IrqLine, console: Console) -> Self {
        let uart = uart_in(&SerialState::default(), &pin).expect("its FIFO is empty");
        let inner = Inner { uart, console, client: ConsoleClient::default(), input_waits: false };
        Self { inner: Mutex::new(inner), can_receive: Condvar::new() }
    }

    pub fn read(&self, port: u16) -> u8 {
        let mut inner = self.inner.lock();
        let value = inner.uart.read((port - FIRST_PORT) as u8);
        self.wake_input(&mut inner);
        value
    }

    pub fn write(&self, port: u16, value: u8) {
        let mut inner = self.inner.lock();
        let register = (port - FIRST_PORT) as u8;
        // Neither the interrupt line nor the `Vec` can fail.
        _ = inner.uart.write(register, value);
        if register == MODEM_CONTROL {
            inner.follow_out2();
        }
        if let Some(byte) = inner.uart.writer_mut().pop() {
            let polled = inner.uart.state().interrupt_enable == 0;
            inner.client.put(byte);
            inner.console.put(byte, if polled { TxMode::Polled } else { TxMode::InterruptDriven });
        } else if register != DATA {
            // A driver ends each burst by turning the transmitter's interrupt off.
            inner.console.flush_terminal();
        }
        self.wake_input(&mut inner);
    }

    /// Gives `bytes` to the guest, and waits for as long as it has no room for them.
    pub fn receive(&self, mut bytes: &[u8]) {
        let mut inner = self.inner.lock();
        while !bytes.is_empty() {
            let taken =
                if inner.can_receive() { inner.uart.enqueue_raw_bytes(bytes) } else { Ok(0) };
            if let Ok(count @ 1..) = taken {
                bytes = &bytes[count..];
            } else {
                inner.input_waits = true;
                self.can_receive.wait(&mut inner);
            }
        }
    }

    /// Connects the port to a client, until that leaves or another comes.
    pub fn serve(&self, mut socket: &UnixStream) -> std::io::Result<()> {
        socket.set_read_timeout(Some(CLIENT_PERIOD))?;
        self.inner.lock().client.attach(socket.try_clone()?);
        let (mut typed, mut chunk) = (Vec::new(), [0; 4096]);
        loop {
            match socket.read(&mut chunk) {
                Ok(0) => return Ok(()),
                Ok(count) => typed.extend(chunk[..count].iter().take(MAX_TYPED - typed.len())),
                Err(error)
                    if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
                Err(error) => return Err(error),
            }
            let mut inner = self.inner.lock();
            if inner.can_receive() && !typed.is_empty() {
                typed.drain(..inner.uart.enqueue_raw_bytes(&typed).unwrap_or(0));
            }
            inner.client.flush();
        }
    }

    pub fn reset(&self) {
        self.restore(&SerialState::default());
    }

    pub fn save(&self) -> SerialState {
        self.inner.lock().uart.state()
    }

    /// A state with more input than a FIFO holds is ignored.
    pub fn restore(&self, state: &SerialState) {
        let uart = &mut self.inner.lock().uart;
        if let Some(new) = uart_in(state, &uart.interrupt_evt().pin) {
            *uart = new;
        }
    }

    /// Flushes the console.
    pub fn flush(&self) {
        let mut inner = self.inner.lock();
        inner.console.flush();
        inner.client.flush();
    }

    fn wake_input(&self, inner: &mut Inner) {
        if inner.input_waits && inner.can_receive() {
            inner.input_waits = false;
            self.can_receive.notify_one();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use apic::IoApic;

    use super::*;
    use crate::devices::console::ConsoleOutput;
    use crate::shutdown::ShutdownRequest;

    #[derive(Default)]
    struct Count(AtomicUsize);

    impl virtio::MsiSink for Count {
        fn send(&self, _: u64, _: u32) {
            self.0.fetch_add(1, Relaxed);
        }
    }

    #[test]
    fn an_interrupt_waits_for_out2() {
        const INTERRUPT_ENABLE: u8 = 1;
        const TRANSMITTER_EMPTY: u8 = 1 << 1;
        let (mut io_apic, count) = (IoApic::default(), Arc::new(Count::default()));
        // Unmasks the pin.
        io_apic.write(0, 0x10 + 2 * u32::from(PIN));
        io_apic.write(0x10, 0x30);
        let pin =
            IrqLine { number: PIN, io_apic: Arc::new(io_apic.into()), interrupts: count.clone() };
        let port = SerialPort::new(
            pin,
            Console::new(ConsoleOutput::None, false, ShutdownRequest::new().0),
        );
        let writes =
            [(MODEM_CONTROL, 0), (INTERRUPT_ENABLE, TRANSMITTER_EMPTY), (MODEM_CONTROL, OUT2)];
        let counts = writes.map(|(register, value)| {
            port.write(FIRST_PORT + u16::from(register), value);
            count.0.load(Relaxed)
        });
        assert_eq!(counts, [0, 0, 1]);
    }
}
