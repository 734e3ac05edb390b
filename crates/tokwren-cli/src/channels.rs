//! Splits gpt-oss's output into its reasoning and its answer, as it streams.
//!
//! The output is a series of `<|channel|>NAME<|message|>TEXT<|end|>`, with more header between them.

#[derive(Debug, Default, PartialEq)]
pub struct Parts {
    pub reasoning: String,
    pub answer: String,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    Header,
    Reasoning,
    Answer,
}

#[derive(Default)]
pub struct Channels {
    place: Place,
    /// A header so far, or the end of a text that may be the start of a marker.
    held: String,
}

const ENDS: [&str; 3] = ["<|end|>", "<|return|>", "<|call|>"];

impl Channels {
    /// What more of the output adds to each part. After the `last` of it nothing is held back.
    pub fn push(&mut self, text: &str, last: bool) -> Parts {
        let mut parts = Parts::default();
        self.held += text;
        loop {
            if self.place == Place::Header {
                let Some((header, rest)) = self.held.split_once("<|message|>") else {
                    // Output that never opens a channel is an answer all the same.
                    if last && !self.held.contains("<|") {
                        parts.answer += &self.held;
                    }
                    return parts;
                };
                (self.place, self.held) = (
                    if header.contains("<|channel|>analysis") { Place::Reasoning } else { Place::Answer },
                    rest.into(),
                );
            }
            let part = if self.place == Place::Reasoning { &mut parts.reasoning } else { &mut parts.answer };
            let Some((at, end)) = ENDS.iter().filter_map(|end| Some((self.held.find(end)?, end))).min() else {
                let may_be_marker = |&at: &usize| !last && ENDS.iter().any(|end| end.starts_with(&self.held[at..]));
                let certain = self.held.rfind('<').filter(may_be_marker).unwrap_or(self.held.len());
                part.extend(self.held.drain(..certain));
                return parts;
            };
            part.push_str(&self.held[..at]);
            (self.place, self.held) = (Place::Header, self.held[at + end.len()..].into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn split(pieces: &[&str]) -> (String, String) {
        let (mut channels, mut all) = (Channels::default(), Parts::default());
        for (index, piece) in pieces.iter().enumerate() {
            let parts = channels.push(piece, index + 1 == pieces.len());
            (all.reasoning, all.answer) = (all.reasoning + &parts.reasoning, all.answer + &parts.answer);
        }
        (all.reasoning, all.answer)
    }

    #[test]
    fn channels_split_wherever_the_tokens_do() {
        let output = "<|channel|>analysis<|message|>1 <|2 né<|end|>\
                      <|start|>assistant<|channel|>final<|message|>答え <<|return|>";
        let cuts: Vec<_> = output.char_indices().map(|(at, _)| at).collect();
        for (index, &a) in cuts.iter().enumerate() {
            for &b in &cuts[index..] {
                assert_eq!(split(&[&output[..a], &output[a..b], &output[b..]]), ("1 <|2 né".into(), "答え <".into()));
            }
        }
    }

    #[test]
    fn nothing_is_lost_when_the_output_stops_early() {
        assert_eq!(split(&["<|channel|>final<|message|>a <|e"]), (String::new(), "a <|e".into()));
        assert_eq!(split(&["plain ", "text"]), (String::new(), "plain text".into()));
        assert_eq!(split(&["<|channel|>anal"]), (String::new(), String::new()));
    }
}
