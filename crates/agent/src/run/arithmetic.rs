//! Catching a false equation in an answer: a model that has a calculator still does sums in its head.

use std::sync::LazyLock;

use regex::Regex;
use rust_decimal::Decimal;

use crate::tools::evaluate;

/// All that might belong to an equation, so that part of a longer one is never judged alone.
static EQUATION: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"([^\p{L}\n:;=]*)=\s*([^\p{L}\n:;=]*)").expect("a valid pattern"));

/// Says what the first false equation in `text` comes to. One that could be read in two ways is let be.
pub(super) fn false_equation(text: &str) -> Option<String> {
    EQUATION.captures_iter(text).find_map(|equation| {
        let (left, right) = (equation.get(1)?, equation[2].split(". ").next()?.trim().trim_end_matches('.'));
        // After a word, a sum may be the tail of a formula, as in "15% of 200 + 3". A sentence's start is safe.
        let starts_clause = left.start() == 0 || text[..left.start()].ends_with(['\n', ':']);
        let left = match left.as_str().rsplit_once(". ") {
            Some((_, sentence)) => sentence.trim(),
            None => starts_clause.then_some(left.as_str().trim())?,
        };
        let has_thousands = |text: &str| {
            text.split('.').skip(1).any(|rest| rest.bytes().take_while(u8::is_ascii_digit).count() == 3)
        };
        let is_sum =
            left.starts_with(|c: char| c.is_ascii_digit() || c == '(') && left.contains([' ', '*', '+']);
        if !is_sum || has_thousands(left) || has_thousands(right) {
            return None;
        }
        let (claimed, result) = (Decimal::from_str_exact(right).ok()?, evaluate(left).ok()?);
        let exact = Decimal::from_str_exact(result.split(' ').next()?).ok()?;
        let last_place = Decimal::new(1, claimed.scale());
        (exact.checked_sub(claimed)?.abs() >= last_place).then(|| format!("{left} is {result}, not {right}"))
    })
}

#[cfg(test)]
mod tests {
    use super::false_equation;

    #[test]
    fn only_a_plainly_false_equation_is_caught() {
        for text in
            ["48 * 37 = 1618", "There are 48. 48 * 37 = 1618. That is all.", "Total: 48 * 37 = 1618 chairs"]
        {
            assert_eq!(false_equation(text).as_deref(), Some("48 * 37 is 1776, not 1618"), "{text}");
        }
        for text in [
            "48 * 37 = 1776.",
            "10 / 3 = 3.33",
            "1.200 + 300 = 1.500",
            "1,5 * 2 = 3",
            "2 * 600 = 1,200",
            "1 / 4 = 25%",
            "x + 2 * 3 = 10",
            "15% of 200 + 3 = 33",
            "2 + 3 = 1 + 4",
            "port = 9443",
            "1 = 7",
            "2024-05 = 310",
        ] {
            assert_eq!(false_equation(text), None, "{text}");
        }
    }
}
