//! Overrides of a GPU back end's choices and limits, from the environment.

use crate::{Error, Result};

#[derive(Clone, Debug, Default)]
pub(crate) struct Overrides(Vec<(String, usize)>);

impl Overrides {
    /// From a variable that holds a list such as `sms=82,decode.kib=136`.
    pub fn read(variable: &'static str) -> Result<Self> {
        let parse = |setting: &str| {
            let parsed = setting.split_once('=').and_then(|(name, value)| Some((name.to_owned(), value.parse().ok()?)));
            let message = || format!("{setting:?} is not a name, = and a whole number");
            parsed.ok_or_else(|| Error::Invalid { op: variable, message: message() })
        };
        std::env::var(variable).unwrap_or_default().split_terminator(',').map(parse).collect::<Result<_>>().map(Self)
    }

    pub fn get(&self, name: &str) -> Option<usize> {
        self.0.iter().find(|(overridden, _)| overridden == name).map(|&(_, value)| value)
    }
}
