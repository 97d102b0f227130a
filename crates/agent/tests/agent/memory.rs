use pavio_agent::{Run, Store, Task};
use serde_json::Value;

use crate::server::*;

/// The cheap model writes a summary of 12 lines, and the other echoes the question.
fn reply(request: &Value) -> Reply {
    match request["model"].as_str() {
        Some("cheap") => says(&(1..=12).map(|n| format!("fact {n}\n")).collect::<String>()),
        _ => says(&texts(request).pop().unwrap().replace('q', "a")),
    }
}

#[tokio::test]
async fn past_twelve_messages_the_older_ones_are_summarised() {
    for is_stored in [true, false] {
        let (server, folder) = (Server::with(reply).await, tempfile::tempdir().unwrap());
        let agent = server.bare().summary_model("cheap").store(Store::new(&folder)).build().unwrap();
        let mut runs: Vec<Run> = Vec::new();
        for n in 1..=9 {
            let task = Task::new(format!("q{n}"));
            let task = if is_stored {
                task.session("../k")
            } else {
                runs.last().into_iter().fold(task, Task::after)
            };
            runs.push(agent.run(task).await.unwrap());
        }
        assert_eq!((server.requests().len(), server.texts(6).len()), (10, 13), "12 messages stay whole");
        assert_has(server.last_text(7), "User: q4\nAssistant: a4\n");
        assert!(!server.last_text(7).contains("q5"));
        assert!(server.texts(8)[0].ends_with("fact 9\nfact 10"));
        assert_eq!(server.texts(8)[1..], ["q5", "a5", "q6", "a6", "q7", "a7", "q8"]);
        assert!(server.texts(9).starts_with(&server.texts(8)));
        assert_eq!(
            (runs[7].record().turns, runs[7].record().input_tokens),
            (1, 200),
            "the summary's cost counts"
        );
    }
}

#[tokio::test]
async fn a_summary_that_was_cut_off_or_filtered_leaves_the_memory_as_it_was() {
    for finish in ["length", "content_filter"] {
        let server = Server::with(move |request| match request["model"].as_str() {
            Some("cheap") => message(serde_json::json!({"content": "The user"}), finish),
            _ => reply(request),
        })
        .await;
        let folder = tempfile::tempdir().unwrap();
        let agent = server.bare().summary_model("cheap").store(Store::new(&folder)).build().unwrap();
        for n in 1..=9 {
            agent.run(Task::new(format!("q{n}")).session("k")).await.unwrap();
        }
        let last = texts(&server.requests().pop().unwrap());
        assert_eq!((last.len(), last[0].as_str()), (17, "q1"));
    }
}

#[tokio::test]
async fn concurrent_runs_of_a_session_are_all_remembered() {
    let (server, folder) = (Server::with(reply).await, tempfile::tempdir().unwrap());
    let agent = server.bare().store(Store::new(&folder)).journal(false).build().unwrap();
    futures::future::try_join_all((0..5).map(|n| agent.run(Task::new(format!("q{n}")).session("k"))))
        .await
        .unwrap();
    agent.run(Task::new("q").session("k")).await.unwrap();
    assert_eq!(server.texts(5).len(), 11);
    assert_eq!(Store::new(&folder).runs().unwrap().count(), 0);
}

#[tokio::test]
async fn erasing_a_subject_leaves_none_of_their_text_and_all_of_others() {
    let (server, folder) = (Server::with(reply).await, tempfile::tempdir().unwrap());
    let store = Store::new(&folder);
    let agent = server.bare().store(store.clone()).build().unwrap();
    agent.run(Task::new("SECRET").session("one").subject("ana")).await.unwrap();
    agent.run(Task::new("no subject given").session("one")).await.unwrap();
    agent.run(Task::new("KEPT").session("two").subject("bia")).await.unwrap();
    let crossed = agent.run(Task::new("hi").session("one").subject("bia")).await.unwrap_err();
    assert_has(crossed.to_string(), "belongs to another subject");

    let erased = store.erase_subject("ana").unwrap();
    assert_eq!((erased.runs, erased.sessions), (2, 1));
    let entries: Vec<_> = walkdir::WalkDir::new(folder.path().join("agent")).into_iter().flatten().collect();
    let stored: String =
        entries.iter().filter_map(|entry| std::fs::read_to_string(entry.path()).ok()).collect();
    assert!(stored.contains("KEPT") && !stored.contains("SECRET") && !stored.contains("ana"));
    #[cfg(unix)]
    for entry in entries {
        assert_eq!(std::os::unix::fs::MetadataExt::mode(&entry.metadata().unwrap()) & 0o077, 0, "{entry:?}");
    }
}

#[tokio::test]
async fn a_cut_answer_is_remembered_until_the_whole_replaces_it() {
    let cut = message(serde_json::json!({"content": "It"}), "length");
    let server = Server::script([cut, says("a2"), says("It is."), says("a3")]).await;
    let folder = tempfile::tempdir().unwrap();
    let builder = server.bare().store(Store::new(&folder));
    let agent = builder.clone().build().unwrap();
    let first = agent.run(Task::new("q1").session("k")).await.unwrap();
    agent.run(Task::new("q2").after(&first)).await.unwrap();
    assert_eq!(server.texts(1), ["q1", "It", "q2"]);

    builder
        .limits(limits(|limits| limits.max_reply_tokens = 9000))
        .build()
        .unwrap()
        .resume(first)
        .await
        .unwrap();
    agent.run(Task::new("q3").session("k")).await.unwrap();
    assert_eq!(server.texts(3), ["q1", "It is.", "q3"]);
}
