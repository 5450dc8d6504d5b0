//! Turns the threads' stacks into a call tree, and into the calls of a timeline.

use std::io;

use super::call_tree::{CallTree, MAX_DEPTH};
use super::timeline::{Timeline, Track};
use crate::Filter;
use crate::call_stack::{Observer, Thread};
use crate::decode::collector::{Event, Step};

/// A frame that is open in the outputs.
struct OpenFrame {
    /// Its label, if it is in the timeline.
    timeline_label: Option<u32>,
    start_time: u64,
    node: u32,
}

#[derive(Default)]
struct OpenStack {
    frames: Vec<OpenFrame>,
    /// Where the frames are shown, and the tree's root for the thread's name.
    place: Option<(Track, u32)>,
    /// The time of its last step.
    time: u64,
}

pub struct Stacks<'a> {
    filter: &'a Filter,
    /// By the thread's index.
    open: Vec<OpenStack>,
    last_thread: usize,
    pub tree: CallTree,
    pub timeline: Option<Timeline<'a>>,
}

impl<'a> Stacks<'a> {
    pub fn new(filter: &'a Filter, timeline: Option<Timeline<'a>>) -> Self {
        Self { filter, open: Vec::new(), last_thread: 0, tree: CallTree::default(), timeline }
    }
}

impl OpenStack {
    /// Ends all frames but the outermost `keep`.
    fn close(&mut self, keep: usize, timeline: &mut Option<Timeline<'_>>) -> io::Result<()> {
        for frame in self.frames.drain(keep.min(self.frames.len())..).rev() {
            if let (Some(label), Some(timeline), Some((track, _))) =
                (frame.timeline_label, timeline.as_mut(), &self.place)
            {
                timeline.end(track, label, frame.start_time..self.time)?;
            }
        }
        Ok(())
    }
}

impl Observer for Stacks<'_> {
    fn step(&mut self, thread: &Thread, step: &Step, unchanged: usize) -> io::Result<()> {
        if self.open.len() <= thread.index {
            self.open.resize_with(thread.index + 1, OpenStack::default);
        }
        let (open, timeline) = (&mut self.open[thread.index], &mut self.timeline);
        let was_running = std::mem::replace(&mut self.last_thread, thread.index) == thread.index;
        if !thread.is_selected || !self.filter.selects_time(step.lookup_time) {
            return open.close(0, timeline);
        }
        let splits_by_cpu = timeline.as_ref().is_some_and(Timeline::has_a_track_for_each_cpu);
        let is_in_place = |track: &Track| {
            track.name == thread.name && (track.cpu == thread.cpu || !splits_by_cpu)
        };
        if !open.place.as_ref().is_some_and(|it| is_in_place(&it.0)) {
            if was_running && open.place.as_ref().is_some_and(|it| it.0.cpu == thread.cpu) {
                open.time = thread.time;
            }
            open.close(0, timeline)?;
            let track = Track::of(thread);
            timeline.iter_mut().try_for_each(|it| it.name_track(&track))?;
            open.place = Some((track, self.tree.root(&thread.name)));
        }
        open.time = thread.time;
        open.close(unchanged, timeline)?;

        let (frames, Some((track, root))) = (thread.stack.frames(), &open.place) else {
            return Ok(());
        };
        let mut node = open.frames.last().map_or(*root, |it| it.node);
        for label in frames.iter().take(MAX_DEPTH).skip(open.frames.len()).map(|it| it.label()) {
            node = label.map_or(node, |label| self.tree.callee(node, label));
            let mut timeline_label = None;
            if let (Some(label), Some(timeline)) = (label, timeline.as_mut()) {
                timeline_label = timeline.begin(track, label, thread.time)?.then_some(label);
            }
            open.frames.push(OpenFrame { timeline_label, start_time: thread.time, node });
        }
        if let Event::Block { instructions, .. } = step.event {
            let is_truncated = frames.iter().skip(MAX_DEPTH).take(2).any(|it| it.label().is_some());
            self.tree.count(node, instructions, is_truncated);
        }
        Ok(())
    }

    fn end(&mut self, thread: &Thread, _: u64) -> io::Result<()> {
        let Some(open) = self.open.get_mut(thread.index) else { return Ok(()) };
        open.close(0, &mut self.timeline).map(|()| open.place = None)
    }
}
