//! Walks through code up to the branch that the next packet describes.

use x86::CodeSize;

use super::blocks::{Block, Blocks};
use super::{BranchKind, Code, DecodeError, Run, Visitor};

/// So many blocks without a branch that needs a packet are a loop that never ends.
const MAX_BLOCKS_WITHOUT_PACKET: u32 = 1 << 14;

pub(super) struct Walker<'a, C, V> {
    /// The next instruction, while tracing is on and the decoder is in sync.
    pub ip: Option<u64>,
    pub visitor: &'a mut V,
    size: CodeSize,
    /// A ring of return addresses, and how many of them are valid.
    returns: [u64; 256],
    top: u8,
    depth: u8,
    blocks: &'a mut Blocks,
    code: &'a mut C,
}

impl<'a, C: Code, V: Visitor> Walker<'a, C, V> {
    pub fn new(blocks: &'a mut Blocks, code: &'a mut C, visitor: &'a mut V) -> Self {
        Self {
            ip: None,
            visitor,
            size: CodeSize::Bits64,
            returns: [0; 256],
            top: 0,
            depth: 0,
            blocks,
            code,
        }
    }

    pub fn forget_calls(&mut self) {
        self.depth = 0;
    }

    pub fn change_size(&mut self, size: CodeSize) {
        if std::mem::replace(&mut self.size, size) != size {
            self.blocks.forget_addresses();
        }
    }

    pub fn seek(&mut self, tsc: Option<u64>) {
        if self.code.seek(tsc) {
            self.blocks.forget_addresses();
        }
    }

    pub fn has_code(&mut self, ip: u64) -> bool {
        self.blocks.at(ip, self.size, self.code).is_ok()
    }

    /// Uses up the lowest `left` of `bits`, oldest first. Returns how many remain because an
    /// indirect branch comes before them.
    #[inline(always)]
    pub fn take_bits(&mut self, bits: u64, mut left: u32) -> Result<u32, DecodeError> {
        let Some(mut ip) = self.ip else { return Ok(0) };
        let mut without_packet = 0;
        let outcome = loop {
            let block = match self.block(ip, &mut without_packet) {
                Ok(block) => block,
                Err(fault) => break Err(fault),
            };
            let taken = bits >> (left - 1) & 1 != 0;
            let next = match block.ending {
                BranchKind::Conditional => {
                    ip.wrapping_add_signed(if taken { block.target } else { block.size.into() })
                }
                BranchKind::Return if !taken => break Err(DecodeError::Mismatch),
                BranchKind::Return => match self.pop() {
                    Some(address) => address,
                    None => break Err(DecodeError::UnknownCall),
                },
                BranchKind::None | BranchKind::Jump | BranchKind::Call => {
                    ip = self.run_through(ip, &block);
                    continue;
                }
                _ => break Ok(left),
            };
            self.visit_branch(ip, &block, taken && block.ending == BranchKind::Conditional);
            (ip, left, without_packet) = (next, left - 1, 0);
            if left == 0 {
                break Ok(0);
            }
        };
        self.ip = Some(ip);
        outcome
    }

    /// Runs up to and including the branch of a TIP, or of a TIP.PGD that `disables`, which may
    /// also stand for a conditional branch or a direct one to its address. Says whether it is far.
    #[inline]
    pub fn take_tip(&mut self, disables: Option<Option<u64>>) -> Result<bool, DecodeError> {
        let mut without_packet = 0;
        while let Some(ip) = self.ip {
            let block = self.block(ip, &mut without_packet)?;
            match block.ending {
                BranchKind::None | BranchKind::Jump | BranchKind::Call => {
                    self.ip = Some(self.run_through(ip, &block));
                    if block.ending == BranchKind::None || disables != Some(self.ip) {
                        continue;
                    }
                    break;
                }
                BranchKind::Conditional if disables.is_none() => return Err(DecodeError::Mismatch),
                BranchKind::IndirectCall => self.push(ip.wrapping_add(block.size.into())),
                BranchKind::Return => _ = self.pop(),
                _ => {}
            }
            self.visit(ip, &block);
            return Ok(matches!(
                block.ending,
                BranchKind::FarJump | BranchKind::FarCall | BranchKind::FarReturn
            ));
        }
        Ok(false)
    }

    /// Runs up to the instruction at `target`, before which no branch may need a packet.
    pub fn walk_to(&mut self, target: u64) -> Result<(), DecodeError> {
        let mut without_packet = 0;
        while let Some(ip) = self.ip.filter(|&ip| ip != target) {
            let block = self.block(ip, &mut without_packet)?;
            let mut end = ip;
            let before = self.blocks.lengths(&block).iter().position(|&len| {
                let start = end;
                end = end.wrapping_add(len.into());
                start == target
            });
            self.ip = Some(match (before, block.ending) {
                (Some(count), _) => {
                    self.visit(
                        ip,
                        &Block { instructions: count as u16, ending: BranchKind::None, ..block },
                    );
                    target
                }
                (None, BranchKind::None | BranchKind::Jump | BranchKind::Call) => {
                    self.run_through(ip, &block)
                }
                _ => return Err(DecodeError::Mismatch),
            });
        }
        Ok(())
    }

    #[inline(always)]
    fn block(&mut self, ip: u64, without_packet: &mut u32) -> Result<Block, DecodeError> {
        *without_packet += 1;
        if *without_packet > MAX_BLOCKS_WITHOUT_PACKET {
            Err(DecodeError::Mismatch)
        } else {
            self.blocks.at(ip, self.size, self.code)
        }
    }

    /// Runs a block that needs no packet, and returns the address after it.
    #[inline(always)]
    fn run_through(&mut self, ip: u64, block: &Block) -> u64 {
        self.visit(ip, block);
        let end = ip.wrapping_add(block.size.into());
        if block.ending == BranchKind::Call {
            self.push(end);
        }
        if block.ending == BranchKind::None { end } else { ip.wrapping_add_signed(block.target) }
    }

    #[inline(always)]
    fn visit(&mut self, ip: u64, block: &Block) {
        self.visit_branch(ip, block, false);
    }

    #[inline(always)]
    fn visit_branch(&mut self, ip: u64, block: &Block, is_taken: bool) {
        let (lengths, &Block { function, ending, .. }) = (self.blocks.lengths(block), block);
        self.visitor.run(Run { ip, lengths, function, ending, is_taken });
    }

    #[inline(always)]
    fn push(&mut self, address: u64) {
        (self.top, self.depth) = (self.top.wrapping_add(1), self.depth.saturating_add(1));
        self.returns[usize::from(self.top)] = address;
    }

    #[inline(always)]
    fn pop(&mut self) -> Option<u64> {
        self.depth = self.depth.checked_sub(1)?;
        self.top = self.top.wrapping_sub(1);
        Some(self.returns[usize::from(self.top.wrapping_add(1))])
    }
}
