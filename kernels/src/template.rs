//! GLSL files, and the filling of their hooks.

/// The text of a file in `glsl/`.
macro_rules! glsl {
    ($path:literal) => {
        include_str!(concat!("../glsl/", $path))
    };
}
pub(crate) use glsl;

/// Replaces each hook: a dollar sign and lower-case letters. A filling's further lines get the hook's indentation.
pub(crate) fn fill(template: &str, hooks: &[(&str, &str)]) -> String {
    let mut text = String::with_capacity(2 * template.len());
    for line in template.split_inclusive('\n') {
        let line_break = || format!("\n{}", &line[..line.len() - line.trim_start().len()]);
        let mut pieces = line.split('$');
        text.extend(pieces.next());
        for piece in pieces {
            let (name, rest) = piece.split_at(piece.find(|c: char| !c.is_ascii_lowercase()).unwrap_or(piece.len()));
            let Some((_, filling)) = hooks.iter().find(|(hook, _)| *hook == name) else {
                unreachable!("nothing fills the hook `{name}`")
            };
            text.push_str(&filling.replace('\n', &line_break()));
            text.push_str(rest);
        }
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_hook_ends_at_the_first_other_character_and_keeps_its_indentation() {
        let filled = super::fill("$name_end() {\n    $lines\n}", &[("name", "sum"), ("lines", "a;\nb;")]);
        assert_eq!(filled, "sum_end() {\n    a;\n    b;\n}");
    }
}
