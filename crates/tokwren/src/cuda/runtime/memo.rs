//! Remembers the choices that take a search. A step asks the same few questions in every layer, and a search takes
//! longer than the launch that it is for.

use std::{
    any::{Any, TypeId},
    collections::HashMap,
    hash::Hash,
    sync::Mutex,
};

use crate::lock::lock;

/// For one type of question. They are all forgotten when there are so many.
const MOST_ANSWERS: usize = 1024;

/// A map for each type of question and answer.
#[derive(Debug, Default)]
pub struct Memo(Mutex<HashMap<TypeId, Box<dyn Any + Send>>>);

impl Memo {
    /// `search` must depend on the question alone, and ask this nothing.
    pub fn answer<Q, A>(&self, question: Q, search: impl FnOnce() -> A) -> A
    where
        Q: Eq + Hash + Send + 'static,
        A: Copy + Send + 'static,
    {
        let mut maps = lock(&self.0);
        let map = maps.entry(TypeId::of::<HashMap<Q, A>>()).or_insert_with(|| Box::new(HashMap::<Q, A>::new()));
        let answers: &mut HashMap<Q, A> = map.downcast_mut().expect("a map is kept under its own type");
        if answers.len() == MOST_ANSWERS {
            answers.clear();
        }
        *answers.entry(question).or_insert_with(search)
    }
}

/// A copy starts empty, since its owner may be changed.
impl Clone for Memo {
    fn clone(&self) -> Self {
        Self::default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_question_is_searched_once_until_many_others_have_come() {
        let memo = Memo::default();
        assert_eq!(memo.answer(0usize, || 'a'), 'a');
        assert_eq!(memo.answer(0usize, || 'b'), 'a');
        assert_eq!(memo.answer(0u8, || 'c'), 'c');
        for question in 1..=MOST_ANSWERS {
            assert_eq!(memo.answer(question, || 'd'), 'd');
        }
        assert_eq!(memo.answer(0usize, || 'e'), 'e');
    }
}
