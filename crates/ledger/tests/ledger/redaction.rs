//! 12.ABC.345/01DE-35 is the Receita Federal's example of an alphanumeric CNPJ, and the cards are the networks' test
//! numbers.

use pavio_ledger::Redactor;
use serde_json::json;

#[test]
fn each_kind_is_found_however_it_is_written() {
    // Put together here, so that no scanner takes this file for a leak.
    let long = "a1B2".repeat(11);
    let secrets = [
        format!("sk-proj-{long}"),
        format!("ghp_{long}"),
        format!("pavio-{}", &long[..43]),
        format!("AKIA{}", "A1".repeat(8)),
        format!("eyJ{long}.{long}.{long}"),
        format!("-----BEGIN RSA {0}-----\n{long}\n-----END RSA {0}-----", "PRIVATE KEY"),
        format!("-----BEGIN PGP {0} BLOCK-----\n{long}\n-----END PGP {0} BLOCK-----", "PRIVATE KEY"),
    ];
    let kinds: [(&str, &[&str]); 6] = [
        (
            "CPF",
            &[
                "529.982.247-25",
                "52998224725",
                "529 982 247 25",
                "529982247-25",
                "529.982.247 - 25",
                "529.982.247\u{2011}25",
            ],
        ),
        (
            "CNPJ",
            &[
                "11.222.333/0001-81",
                "11222333000181",
                "11.222.333 / 0001 - 81",
                "12.ABC.345/01DE-35",
                "12ABC34501DE35",
                "12abc34501de35",
            ],
        ),
        (
            "CARD",
            &[
                "4111111111111111",
                "4111 1111 1111 1111",
                "5555-5555-5555-4444",
                "5555 - 5555 - 5555 - 4444",
                "3782 822463 10005",
            ],
        ),
        ("EMAIL", &["ana.silva+x@example.com.br", "joão@exemplo.br"]),
        (
            "PHONE",
            &[
                "+55 (11) 91234-5678",
                "(11) 3234-5678",
                "11912345678",
                "11 9 1234-5678",
                "91234-5678",
                "5511912345678",
                "+1 415 555 0132",
                "(415) 555-0132",
                "(415) 555 2671",
                "415 555 2671",
                "(11) 98765 - 4321",
                "+351912345678",
            ],
        ),
        ("SECRET", &secrets.each_ref().map(String::as_str)),
    ];
    for (label, samples) in kinds {
        for sample in samples {
            for (before, after) in [("", ""), ("é ", ", não?"), ("1:", " 123\n")] {
                // An international number has no known length, so it would take in digits that follow.
                let after = if sample.starts_with('+') { after.trim_start_matches(" 123") } else { after };
                let redacted = Redactor::default().text(&format!("{before}{sample}{after}"));
                assert_eq!(redacted, format!("{before}[{label}]{after}"), "{sample}");
            }
        }
    }
}

#[test]
fn only_the_value_of_a_named_secret_goes() {
    for (text, expected) in [
        ("minha Senha: abc123 ok", "minha Senha: [SECRET] ok"),
        ("DB_PASSWORD=\"two words\"", "DB_PASSWORD=\"[SECRET]\""),
        ("postgres://app:s3cr3t@db/x", "postgres://app:[SECRET]@db/x"),
        ("Bearer abcdefghijklmnop.q", "Bearer [SECRET]"),
        ("**Senha:** Hunter2x ok", "**Senha:** [SECRET] ok"),
        ("**Password**: x ok", "**Password**: [SECRET] ok"),
        ("Senha:\nHunter2x\nok", "Senha:\n[SECRET]\nok"),
        ("-H 'Authorization: Token abcdef' url", "-H 'Authorization: [SECRET]' url"),
        ("Authorization: Digest user=\"a\", response=\"b\"\nok", "Authorization: [SECRET]\nok"),
        ("<password>x y</password>", "<password>[SECRET]</password>"),
        ("pwd=x ok", "pwd=[SECRET] ok"),
        ("'pwd' => 'x'", "'pwd' => '[SECRET]'"),
        ("--password x ok", "--password [SECRET] ok"),
        ("minha senha é x ok", "minha senha é [SECRET] ok"),
        ("my password for the bank is \"a b\"", "my password for the bank is \"[SECRET]\""),
        ("cpf52998224725", "cpf[CPF]"),
        ("+351 912 345 678 12345", "[PHONE] 12345"),
        ("123 529.982.247-25 529.982.247-25", "123 [CPF] [CPF]"),
    ] {
        assert_eq!(Redactor::default().text(text), expected);
    }
}

#[test]
fn numbers_that_only_look_alike_stay() {
    for text in [
        "529.982.247-26",
        "111.111.111-11",
        "11.222.333/0001-82",
        "12.ABC.345/01DE-36",
        "4111 1111 1111 1112",
        "9952998224725000000000",
        "2020-2024, R$ 1.234,56, 2026-12-25, CEP 01310-100, 1766701084",
        "max_tokens: 12",
        "each token is a piece, 3000 - 4000 of them",
    ] {
        assert_eq!(Redactor::default().text(text), text);
    }
}

#[test]
fn tool_arguments_numbers_field_names_and_the_operators_patterns_are_covered() {
    let redactor = Redactor { patterns: vec![r"PED-\d+".parse().unwrap(), "z*".parse().unwrap()] };
    let value = json!({
        "arguments": r#"{"to": "jo\u00e3o@example.com", "cnpj": "x\n12ABC34501DE35", "senha": 1234}"#,
        "untouched": "{ \"a\" : 1 }",
        "cpf": 52998224725_u64,
        "float": 52998224725.0,
        "ana@example.com": ["PED-77", 12, 0.52998224725],
    });
    let expected = json!({
        "arguments": r#"{"to":"[EMAIL]","cnpj":"x\n[CNPJ]","senha":"[SECRET]"}"#,
        "untouched": "{ \"a\" : 1 }",
        "cpf": "[CPF]",
        "float": "[CPF]",
        "[EMAIL]": ["[REDACTED]", 12, 0.52998224725],
    });
    assert_eq!(redactor.json(&value), expected);
}
