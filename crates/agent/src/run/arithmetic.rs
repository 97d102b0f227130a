//! Checking the arithmetic in an answer: a model that has a calculator still does sums in its head.

use std::sync::LazyLock;

use regex::Regex;
use rust_decimal::Decimal;

use crate::tools::evaluate;

/// All that might belong to an equation, so that part of a longer one is never judged alone.
static EQUATION: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"([^\p{L}\n:;=]*)=\s*([^\p{L}\n:;=]*)").expect("a valid pattern"));

static FORMULA: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"[\d(][\d ()%.*/+^-]*[\d)%]").expect("a valid pattern"));
static PERCENT_OF: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i) ?(%|per ?cent|por cento) (of|de) (R?\$ ?)?").expect("a valid pattern")
});

/// A request for arithmetic, in English or Portuguese.
static ASKS_FOR_SUM: LazyLock<Regex> = LazyLock::new(|| {
    let english = "add|sum|plus|subtract|minus|times|double|triple|halve";
    let portuguese =
        r"som(a|ar|ad[oa]s?)|some (\d+|[oa]s?)|adicione|acrescente|subtraia|vezes|dobr[eo]|metade";
    Regex::new(&format!(r"(?i)\b({english}|{portuguese}|(multipl|divid|calcul)\w+)\b"))
        .expect("a valid pattern")
});
/// Shorter numbers are mostly counts, which a model may well make itself.
static FIGURE: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\d[\d.,]+\d").expect("a valid pattern"));
/// A word that multiplies the number before it, as in "2 dozen".
static SCALE: LazyLock<Regex> = LazyLock::new(|| {
    let words = r"(dozen|hundred|thousand|[mb]illion|dúzia|dezena|centena)s?|mil|[mb]ilh(ão|ões)|k|per ?cent|por cento";
    Regex::new(&format!(r"(?i)^[\d\s]*(\.\d+)?\s*({words})\b")).expect("a valid pattern")
});
/// After any other word, a sum may be the tail of a formula, as in "15% of 200 + 3".
const BEFORE_A_WHOLE_SUM: [&str; 9] = ["is", "are", "was", "be", "so", "é", "são", "foi", "seja"];

/// Whether `answer` seems to rest on a sum that it does not show: `question` asks for one, or the answer has a figure
/// that is nowhere in what is `known`.
pub(super) fn is_unchecked<'a>(
    answer: &str,
    question: &'a str,
    known: impl Iterator<Item = &'a str>,
) -> bool {
    let digits = |figure: regex::Match| figure.as_str().replace([',', '.'], "").trim_matches('0').to_owned();
    let known: Vec<_> = known.chain([question]).flat_map(|text| FIGURE.find_iter(text)).map(digits).collect();
    let is_asked = ASKS_FOR_SUM.is_match(question) && answer.contains(|c: char| c.is_ascii_digit());
    let is_new = FIGURE.find_iter(answer).any(|figure| !known.contains(&digits(figure)));
    (is_asked || is_new) && equations(answer).next().is_none()
}

/// The formula in `question` of which `expression` is a copy that has lost parentheses or percent signs.
pub(super) fn miscopied(question: &str, expression: &str) -> Option<String> {
    let bare = |text: &str| text.replace([' ', '(', ')', '%'], "");
    let (question, value) = (PERCENT_OF.replace_all(question, "% * "), evaluate(expression).ok()?);
    let formulas = FORMULA.find_iter(&question).map(|formula| formula.as_str());
    let alike = formulas.filter(|formula| bare(formula) == bare(expression));
    let alike: Vec<_> = alike.filter_map(|formula| Some((formula, evaluate(formula).ok()?))).collect();
    let is_right = alike.iter().any(|(_, own)| *own == value);
    alike.first().filter(|_| !is_right).map(|(formula, _)| (*formula).to_owned())
}

/// Says what the first false equation in `text` comes to.
pub(super) fn false_equation(text: &str) -> Option<String> {
    equations(text).find_map(Result::err)
}

/// Checks each equation in `text`. One that could be read in two ways is left out.
fn equations(text: &str) -> impl Iterator<Item = Result<(), String>> {
    EQUATION.captures_iter(text).filter_map(|equation| {
        let (left, right) =
            (equation.get(1)?, equation[2].split(". ").next()?.trim().trim_end_matches(['.', ',']));
        let before = &text[..left.start()];
        let word = before.rsplit(' ').next()?.to_lowercase();
        let is_whole =
            before.is_empty() || before.ends_with(['\n', ':']) || BEFORE_A_WHOLE_SUM.contains(&&*word);
        let left = match left.as_str().rsplit_once(". ") {
            Some((_, sentence)) => sentence.trim(),
            None => is_whole.then_some(left.as_str().trim_start_matches(", ").trim())?,
        };
        let has_thousands = |text: &str| {
            text.split('.').skip(1).any(|rest| rest.bytes().take_while(u8::is_ascii_digit).count() == 3)
        };
        let is_sum =
            left.starts_with(|c: char| c.is_ascii_digit() || c == '(') && left.contains([' ', '*', '+']);
        let is_scaled = SCALE.is_match(&text[equation.get(2)?.start()..]);
        if !is_sum || is_scaled || has_thousands(left) {
            return None;
        }
        let result = evaluate(left).ok()?;
        let exact = Decimal::from_str_exact(result.split(' ').next()?).ok()?;
        // As English writes numbers, and as Portuguese does.
        let readings = [right.replace(',', ""), right.replace('.', "").replace(',', ".")];
        let claims: Vec<_> = readings.iter().filter_map(|text| Decimal::from_str_exact(text).ok()).collect();
        let is_near = |claim: &Decimal| {
            exact.checked_sub(*claim).is_some_and(|error| error.abs() < Decimal::new(1, claim.scale()))
        };
        let is_true = claims.first().map(|_| claims.iter().any(is_near))?;
        Some(if is_true { Ok(()) } else { Err(format!("{left} is {result}, not {right}")) })
    })
}

#[cfg(test)]
mod tests {
    use super::{false_equation, is_unchecked, miscopied};

    #[test]
    fn only_lost_parentheses_and_percent_signs_are_mended() {
        for (question, expression, formula) in [
            ("What is (8 + 7) * 6?", "8+7*6", Some("(8 + 7) * 6")),
            ("Quanto é 15% de R$ 80?", "15 * 80", Some("15% * 80")),
            ("What is 15 percent of 80.", "15 * 80", Some("15% * 80")),
            ("What is 15% of 80?", "0.15 * 80", None),
            ("What is (8 + 7) * 6?", "8 + 7", None),
            ("What is (8 * 7) + 6?", "8 * 7 + 6", None),
            ("Is (8 + 7) * 6 more than 8 + 7 * 6?", "8 + 7 * 6", None),
        ] {
            assert_eq!(miscopied(question, expression).as_deref(), formula, "{question} {expression}");
        }
    }

    #[test]
    fn a_sum_that_is_not_shown_is_doubted() {
        for (question, answer, is_doubted) in [
            ("How many chairs? Add 100", "There are 48.", true),
            ("Quantas cadeiras? Some 100", "São 148.", true),
            ("What do the chairs cost?", "They cost 59,952.", true),
            ("How many chairs? Add 100", "There are 48. 48 + 100 = 148.", false),
            ("Name some chairs", "There are 48.", false),
            ("What does a chair cost?", "R$ 1.249,00", false),
            ("Add a chair to the list", "Done.", false),
        ] {
            let known = ["chairs: 48, at 1249 each"].into_iter();
            assert_eq!(is_unchecked(answer, question, known), is_doubted, "{question} {answer}");
        }
    }

    #[test]
    fn only_a_plainly_false_equation_is_caught() {
        for text in [
            "48 * 37 = 1618",
            "There are 48. 48 * 37 = 1618. That is all.",
            "Total: 48 * 37 = 1618 chairs",
            "The total is 48 * 37 = 1618.",
            "So, 48 * 37 = 1618",
        ] {
            assert_eq!(false_equation(text).as_deref(), Some("48 * 37 is 1776, not 1618"), "{text}");
        }
        for text in ["48 * 37 = 1,618.", "48 * 37 = 1.618,00", "48 * 37 = 1618, so"] {
            assert!(false_equation(text).is_some(), "{text}");
        }
        for text in [
            "48 * 37 = 1776.",
            "48 * 37 = 1.776,00",
            "7 / 2 = 3,5",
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
            "12 + 12 = 2 dozen",
            "750 + 750 = 1.5 mil",
            "2024-05 = 310",
        ] {
            assert_eq!(false_equation(text), None, "{text}");
        }
    }
}
