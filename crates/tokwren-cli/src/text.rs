//! Between text and token ids.

use anyhow::{Context, Result, anyhow};
use tokenizers::Tokenizer;

use crate::{
    files::ModelFiles,
    template::{Message, Template},
};

pub struct Text {
    tokenizer: Tokenizer,
    special: Vec<(u32, String)>,
}

impl Text {
    pub fn load(files: &ModelFiles) -> Result<Self> {
        let path = files
            .find("tokenizer.json")?
            .context("the model has no tokenizer.json; only `score --token-ids` works without one")?;
        let mut tokenizer = Tokenizer::from_file(&path).map_err(|error| anyhow!("{}: {error}", path.display()))?;
        // A tokenizer's file may ask for both, which would silently change the text.
        tokenizer.with_padding(None).with_truncation(None).map_err(anyhow::Error::from_boxed)?;
        let added = tokenizer.get_added_tokens_decoder().into_iter();
        Ok(Self {
            special: added.filter(|(_, token)| token.special).map(|(id, token)| (id, token.content)).collect(),
            tokenizer,
        })
    }

    /// The ids of a text in which special tokens count as such, with any that the tokenizer itself adds.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.tokenizer.encode(text, true).map_err(anyhow::Error::from_boxed)?.get_ids().to_vec())
    }

    /// The ids of a conversation. Special tokens come from the template alone: in a message they stay text.
    pub fn encode_chat(&self, template: &Template, messages: &[Message]) -> Result<Vec<u32>> {
        // A mark inside each one hides it from the template and the tokenizer.
        let unused = |mark: &char| messages.iter().all(|message| !message.content.contains(*mark));
        let mark = ('\u{f0000}'..='\u{10fffd}').find(unused).context("the messages use every private character")?;
        let hide = |content: String, (_, token): &(u32, String)| {
            let (first, rest) = token.split_at(token.ceil_char_boundary(1));
            content.replace(token, &format!("{first}{mark}{rest}"))
        };
        let hidden = |message: &Message| Message {
            content: self.special.iter().fold(message.content.clone(), hide),
            ..*message
        };
        let rendered = template.render(&messages.iter().map(hidden).collect::<Vec<_>>())?;
        let encoding = self.tokenizer.encode(rendered.as_str(), false).map_err(anyhow::Error::from_boxed)?;
        if !rendered.contains(mark) {
            return Ok(encoding.get_ids().to_vec());
        }

        // The text between the template's special tokens is then encoded again, without the marks and as plain text.
        let mut plain = self.tokenizer.clone();
        plain.set_encode_special_tokens(true);
        let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
        let specials = tokens
            .filter(|(id, _)| self.special.iter().any(|special| special.0 == **id))
            .map(|(&id, &span)| (Some(id), span));
        let (mut ids, mut from) = (Vec::new(), 0);
        for (special, (start, end)) in specials.chain([(None, (rendered.len(), rendered.len()))]) {
            let between = rendered.get(from..start).unwrap_or_default().replace(mark, "");
            ids.extend(plain.encode(between, false).map_err(anyhow::Error::from_boxed)?.get_ids());
            ids.extend(special);
            from = end;
        }
        Ok(ids)
    }

    pub fn decoder(&self, keep_special: bool) -> Decoder<'_> {
        Decoder { tokenizer: &self.tokenizer, keep_special, ids: Vec::new(), printed: 0 }
    }
}

/// Turns ids into text as they come.
pub struct Decoder<'a> {
    tokenizer: &'a Tokenizer,
    keep_special: bool,
    /// Those that are held back, after the `printed` ones that give them their context, such as a leading space.
    ids: Vec<u32>,
    printed: usize,
}

impl Decoder<'_> {
    /// The text that `id` completes. A character that straddles tokens is held back, unless this is the `last`.
    pub fn push(&mut self, id: Option<u32>, last: bool) -> Result<String> {
        self.ids.extend(id);
        let decode = |ids| self.tokenizer.decode(ids, !self.keep_special).map_err(anyhow::Error::from_boxed);
        let (before, text) = (decode(&self.ids[..self.printed])?, decode(&self.ids)?);
        let new = text.get(before.len()..).unwrap_or_default();
        if new.is_empty() || (new.ends_with(char::REPLACEMENT_CHARACTER) && !last) {
            return Ok(String::new());
        }
        self.ids.drain(..self.printed);
        self.printed = self.ids.len();
        Ok(new.to_owned())
    }
}
