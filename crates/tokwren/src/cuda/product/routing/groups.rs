//! The lists of groups and of their slots.

use crate::{cuda::runtime::twin, workspace::Scratch};

/// `sizeof(Group)` of `groups.cuh`. The count before the list takes as much.
const GROUP_BYTES: usize = 16;

/// What there is to group.
#[derive(Clone, Copy)]
pub struct Slots {
    pub tokens: usize,
    /// Slots per token.
    pub top_k: usize,
    pub experts: usize,
    /// The most slots in a group.
    pub group_size: usize,
}

impl Slots {
    pub fn count(self) -> usize {
        self.tokens * self.top_k
    }

    /// Each expert may have a group that is not full, and so may the ids that are out of range.
    pub fn most_groups(self) -> usize {
        let full = self.count() / self.group_size;
        self.count().min(full + self.experts + 1)
    }
}

twin! {
    /// `Lists` of `groups.cuh`.
    #[derive(Clone, Copy, Default)]
    pub struct Lists {
        groups: usize,
        slots: usize,
        places: usize,
    }
}

impl Lists {
    pub fn take(scratch: &mut Scratch, slots: Slots) -> Self {
        let count = slots.count();
        Self {
            groups: scratch.take(group_list_bytes(count)),
            slots: scratch.take(slot_list_bytes(count)),
            places: scratch.take(slot_list_bytes(count)),
        }
    }
}

pub fn scratch_bytes(slots: usize) -> usize {
    Scratch::room(&[group_list_bytes(slots), slot_list_bytes(slots), slot_list_bytes(slots)])
}

fn group_list_bytes(slots: usize) -> usize {
    (1 + slots) * GROUP_BYTES
}

fn slot_list_bytes(slots: usize) -> usize {
    slots * size_of::<i32>()
}
