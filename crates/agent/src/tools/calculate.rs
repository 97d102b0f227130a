//! Decimal arithmetic. Every operation is on 96-bit numbers, so no expression takes long or much memory.

use rust_decimal::prelude::ToPrimitive;
use rust_decimal::{Decimal, MathematicalOps, RoundingStrategy};
use schemars::JsonSchema;
use serde::Deserialize;

use crate::Tool;

const MAX_CHARS: usize = 1000;
const MAX_DEPTH: usize = 64;
/// Significant digits shown of a result that is not exact.
const ROUNDED_DIGITS: u32 = 15;
const SYNTAX: &str = "Use only numbers, + - * / % ** ( ) and sqrt, abs, round, min, max";
const OUT_OF_RANGE: &str = "The result is out of range: numbers have at most 28 digits";

#[derive(Deserialize, JsonSchema)]
struct Arguments {
    /// Numbers and operators, with any parentheses and % signs, such as (2 + 3.5) * 4 or 30% * 50
    expression: String,
}

/// `calculate(expression)`: exact decimals of up to 28 digits. A result that had to be rounded says so.
pub fn calculate() -> Tool {
    Tool::new(
        "calculate",
        "Compute an arithmetic expression (somar, vezes, dividir). Call it only when you know every number.",
        |arguments: Arguments| {
            std::future::ready(evaluate(&arguments.expression).map_err(|fault| format!("{fault}.").into()))
        },
    )
    .read_only()
}

type Parsed = Result<Decimal, String>;

fn evaluate(expression: &str) -> Result<String, String> {
    if expression.chars().count() > MAX_CHARS {
        return Err(format!("The expression is longer than {MAX_CHARS} characters"));
    }
    let mut parser = Parser { rest: expression, depth: 0, rounded: false, after_percent: false };
    let value = parser.sum()?;
    if parser.peek().is_some() {
        return Err(parser.unexpected());
    }
    if !parser.rounded {
        return Ok(value.normalize().to_string());
    }
    let whole_digits = value.abs().trunc().mantissa().checked_ilog10().map_or(0, |log| log + 1);
    let shown = value.round_sf(ROUNDED_DIGITS.max(whole_digits)).unwrap_or(value);
    Ok(format!("{} (rounded)", shown.normalize()))
}

struct Parser<'a> {
    rest: &'a str,
    depth: usize,
    rounded: bool,
    /// Whether the last product was a bare percentage.
    after_percent: bool,
}

impl<'a> Parser<'a> {
    fn sum(&mut self) -> Parsed {
        let mut value = self.product()?;
        let first_is_percent = self.after_percent;
        while let Some(operator) = self.eat(&["+", "-", "−"]) {
            let term = self.product()?;
            if self.after_percent && !first_is_percent {
                return Err("Adding a percentage is ambiguous. Write 200 + 10% as 200 * 1.10".into());
            }
            value = self.checked(if operator == "+" {
                value.checked_add(term)
            } else {
                value.checked_sub(term)
            })?;
        }
        Ok(value)
    }

    fn product(&mut self) -> Parsed {
        let mut value = self.signed()?;
        let (mut factors, mut is_percent) = (1, false);
        while let Some(operator) = self.eat(&["*", "×", "/", "÷", "%"]) {
            is_percent = operator == "%" && !self.peek().is_some_and(|c| c.is_ascii_digit() || c == '(');
            let factor = if is_percent { Decimal::ONE_HUNDRED } else { self.signed()? };
            factors += usize::from(!is_percent);
            value = match operator {
                "*" | "×" => {
                    self.nonzero(value.checked_mul(factor), !value.is_zero() && !factor.is_zero())?
                }
                _ if factor.is_zero() => return Err("Division by zero".into()),
                "%" if !is_percent => self.checked(value.checked_rem(factor))?,
                _ => self.nonzero(value.checked_div(factor), !value.is_zero())?,
            };
        }
        self.after_percent = is_percent && factors == 1;
        Ok(value)
    }

    fn signed(&mut self) -> Parsed {
        self.depth += 1;
        if self.depth > MAX_DEPTH {
            return Err(format!("The expression nests deeper than {MAX_DEPTH} levels"));
        }
        let value = match self.eat(&["+", "-", "−"]) {
            Some("+") => self.signed(),
            Some(_) => self.signed().map(|value| -value),
            None => self.power(),
        };
        self.depth -= 1;
        value
    }

    fn power(&mut self) -> Parsed {
        let base = self.atom()?;
        if self.eat(&["**", "^"]).is_none() {
            return Ok(base);
        }
        let exponent = self.signed()?;
        if base.is_zero() && exponent.is_sign_negative() {
            return Err("Division by zero".into());
        }
        let value = if exponent.is_integer() {
            exponent.to_i32().and_then(|exponent| base.checked_powi(exponent.into()))
        } else if base.is_sign_negative() {
            return Err("A negative number has no fractional power".into());
        } else {
            // A float is right to the 15 digits shown, which the decimal library's series is not.
            self.rounded = true;
            let value = base.to_f64().zip(exponent.to_f64()).map(|(base, exponent)| base.powf(exponent));
            value.and_then(|value| Decimal::try_from(value).ok())
        };
        self.nonzero(value, !base.is_zero())
    }

    fn atom(&mut self) -> Parsed {
        match self.peek() {
            Some('(') => {
                self.expect("(")?;
                let value = self.sum()?;
                self.expect(")").map(|()| value)
            }
            Some('0'..='9' | '.') => self.number(),
            _ => match self.eat(&["sqrt", "abs", "round", "min", "max"]) {
                Some(name) => self.function(name),
                None => Err(self.unexpected()),
            },
        }
    }

    fn number(&mut self) -> Parsed {
        let digits = self.take_while(|c| c.is_ascii_digit() || c == '.');
        if digits.matches('.').count() > 1 || digits == "." {
            return Err(format!("{digits} is not a number. Write 1234.5, with no thousands separator"));
        }
        let value = Decimal::from_str_exact(digits).map_err(|_| OUT_OF_RANGE)?;
        let Some(sign) = ["e-", "E-", "e+", "E+", "e", "E"].into_iter().find(|e| self.rest.starts_with(e))
        else {
            return Ok(value);
        };
        self.rest = &self.rest[sign.len()..];
        let exponent: i32 = self.take_while(|c| c.is_ascii_digit()).parse().map_err(|_| SYNTAX)?;
        let scale = Decimal::TEN.checked_powi(if sign.ends_with('-') { -exponent } else { exponent }.into());
        self.nonzero(scale.and_then(|scale| value.checked_mul(scale)), !value.is_zero())
    }

    fn function(&mut self, name: &str) -> Parsed {
        self.expect("(")?;
        let was_rounded = self.rounded;
        let mut arguments = vec![self.sum()?];
        while self.eat(&[","]).is_some() {
            arguments.push(self.sum()?);
        }
        self.expect(")")?;
        let mut round = |value: Decimal, places: Decimal| {
            let places =
                places.to_u32().filter(|_| places.is_integer()).ok_or("round takes 0 or more places")?;
            self.rounded = was_rounded || (self.rounded && places > ROUNDED_DIGITS);
            Ok(value.round_dp_with_strategy(places, RoundingStrategy::MidpointAwayFromZero))
        };
        match (name, arguments.as_slice()) {
            ("round", &[value]) => round(value, Decimal::ZERO),
            ("round", &[value, places]) => round(value, places),
            ("abs", [value]) => Ok(value.abs()),
            ("sqrt", [value]) => {
                let root = value.sqrt().ok_or("A negative number has no square root")?;
                let short = root.round_dp(13).normalize();
                if short.checked_mul(short) == Some(*value) { Ok(short) } else { self.checked(Some(root)) }
            }
            ("min", [first, rest @ ..]) => Ok(*rest.iter().fold(first, Ord::min)),
            ("max", [first, rest @ ..]) => Ok(*rest.iter().fold(first, Ord::max)),
            _ => Err(format!("{name} does not take {} arguments", arguments.len())),
        }
    }

    /// The library rounds silently once the digits run out, so a result that fills them counts as rounded.
    fn checked(&mut self, value: Option<Decimal>) -> Parsed {
        let value = value.ok_or(OUT_OF_RANGE)?;
        let is_full = value.scale() >= 28 || (value.scale() > 0 && value.mantissa().abs() >= 10_i128.pow(27));
        self.rounded |= is_full;
        Ok(value.normalize())
    }

    /// As `checked`, and refuses a zero that only underflow produced.
    fn nonzero(&mut self, value: Option<Decimal>, must_be_nonzero: bool) -> Parsed {
        self.checked(value.filter(|value| !(must_be_nonzero && value.is_zero())))
    }

    fn peek(&mut self) -> Option<char> {
        self.rest = self.rest.trim_start();
        self.rest.chars().next()
    }

    fn eat(&mut self, tokens: &[&'static str]) -> Option<&'static str> {
        self.peek()?;
        let token = tokens.iter().find(|token| self.rest.starts_with(**token))?;
        self.rest = &self.rest[token.len()..];
        Some(token)
    }

    fn expect(&mut self, token: &'static str) -> Result<(), String> {
        self.eat(&[token]).map(drop).ok_or_else(|| self.unexpected())
    }

    fn take_while(&mut self, keep: impl Fn(char) -> bool) -> &'a str {
        let (taken, rest) = self.rest.split_at(self.rest.find(|c| !keep(c)).unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }

    fn unexpected(&mut self) -> String {
        match self.peek() {
            None => "The expression ends too early".into(),
            Some(',') => "A comma is ambiguous. Write 1234.5, with a dot and no thousands separator".into(),
            Some(_) => format!("Cannot read {:?}. {SYNTAX}", pavio_client::text::excerpt(self.rest, 20)),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::evaluate;

    /// The expected values are those of Python's `decimal` module.
    #[test]
    fn computes() {
        for (expression, expected) in [
            ("0.1 + 0.2", "0.3"),
            ("19.90 * 3", "59.7"),
            ("2 + 3 * 4 - (1 - 5) / 8", "14.5"),
            ("-2 ** 2", "-4"),
            ("2 ** 3 ** 2", "512"),
            ("2 ^ -2", "0.25"),
            ("2 ** 64", "18446744073709551616"),
            ("17 % 5", "2"),
            ("15% * 240", "36"),
            ("200 + 200 * 10%", "220"),
            ("6 × 7 ÷ 2", "21"),
            ("1.5e3 + 2E-2", "1500.02"),
            ("sqrt(144) + abs(-1) + max(1, 5, 3) - min(2, 4)", "16"),
            ("round(10 / 3, 2)", "3.33"),
            ("round(2.5)", "3"),
            ("0 * -1", "0"),
            ("1 / 3", "0.333333333333333 (rounded)"),
            ("1 / 3 * 3", "1 (rounded)"),
            ("sqrt(2)", "1.4142135623731 (rounded)"),
            ("2 ** 0.5", "1.4142135623731 (rounded)"),
        ] {
            assert_eq!(evaluate(expression).as_deref(), Ok(expected), "{expression}");
        }
    }

    #[test]
    fn refuses() {
        for (expression, cause) in [
            ("9**9**9", "out of range"),
            ("0.1 ** 100", "out of range"),
            ("1e999999999", "out of range"),
            ("1 / 0", "Division by zero"),
            ("5 % 0", "Division by zero"),
            ("1,5 * 2", "comma is ambiguous"),
            ("1.234.567", "thousands separator"),
            ("200 + 10%", "ambiguous"),
            ("lines + 100", "Cannot read"),
            ("sqrt(-1)", "no square root"),
            ("", "ends too early"),
            (&"(".repeat(900), "nests deeper"),
            (&"1+".repeat(600), "longer than"),
        ] {
            let error = evaluate(expression).expect_err(expression);
            assert!(error.contains(cause), "{expression}: {error}");
        }
    }

    proptest! {
        #![proptest_config(Config { cases: 3000, rng_seed: RngSeed::Fixed(4), ..Config::default() })]

        #[test]
        fn agrees_with_integers(a in -99_999_i128..99_999, b in -99_999_i128..99_999, c in 0_u32..5) {
            let expected = a * b - a + b.pow(c);
            prop_assert_eq!(evaluate(&format!("{a} * {b} - {a} + ({b}) ** {c}")), Ok(expected.to_string()));
        }

        #[test]
        fn never_panics(expression in r"((sqrt|round|abs)\(|[0-9]{1,29}|0\.0{0,27}[1-9]|\*\*|[-+*/%().,e×é ]){1,9}") {
            if let Ok(result) = evaluate(&expression) {
                prop_assert!(result.trim_end_matches(" (rounded)").parse::<f64>().is_ok());
            }
        }
    }
}
