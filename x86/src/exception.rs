//! Exceptions (SDM vol. 3, "Interrupt and Exception Handling").

/// The #GP(0) with which the processor refuses an access to an MSR or a counter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GeneralProtection;

/// The vectors that the architecture defines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
#[expect(missing_docs, reason = "the names are the SDM's")]
pub enum Vector {
    DivideError = 0,
    Debug = 1,
    Nmi = 2,
    Breakpoint = 3,
    Overflow = 4,
    BoundRange = 5,
    InvalidOpcode = 6,
    DeviceNotAvailable = 7,
    DoubleFault = 8,
    InvalidTss = 10,
    SegmentNotPresent = 11,
    StackFault = 12,
    GeneralProtection = 13,
    PageFault = 14,
    X87Error = 16,
    AlignmentCheck = 17,
    SimdError = 19,
}

/// An exception that has yet to be delivered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Exception {
    /// Which exception it is.
    pub vector: Vector,
    /// Pushed for the vectors that [have one](Self::has_error_code).
    pub error_code: u32,
    /// For a page fault, the linear address that goes into CR2.
    pub address: u64,
}

impl Exception {
    /// #UD.
    pub const UD: Self = Self::new(Vector::InvalidOpcode, 0);
    /// #GP(0).
    pub const GP: Self = Self::new(Vector::GeneralProtection, 0);

    /// Any exception but a page fault.
    pub const fn new(vector: Vector, error_code: u32) -> Self {
        Self { vector, error_code, address: 0 }
    }

    /// Whether delivery outside real mode pushes the error code.
    pub fn has_error_code(&self) -> bool {
        matches!(self.vector as u8, 8 | 10..=14 | 17)
    }

    /// Whether raising `second` while delivering this exception is a double fault.
    pub fn causes_double_fault(&self, second: &Self) -> bool {
        let contributory = |vector: Vector| matches!(vector as u8, 0 | 10..=13);
        match self.vector {
            Vector::PageFault => second.vector == Vector::PageFault || contributory(second.vector),
            first => contributory(first) && contributory(second.vector),
        }
    }
}

impl From<GeneralProtection> for Exception {
    fn from(_: GeneralProtection) -> Self {
        Self::GP
    }
}
