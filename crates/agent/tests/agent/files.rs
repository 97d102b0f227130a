use std::fs;

use pavio_agent::tools::Root;
use serde_json::json;
use tempfile::TempDir;

use crate::server::assert_has;

/// `root/`, beside a file and a folder whose name starts the same way.
fn folder(files: &[(&str, &str)]) -> (TempDir, Root) {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files.iter().chain(&[("../secret", "outside"), ("../root2/secret", "outside")]) {
        let path = folder.path().join("root").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, text).unwrap();
    }
    let root = Root::new(folder.path().join("root")).unwrap();
    (folder, root)
}

#[cfg(unix)]
#[tokio::test]
async fn nothing_leads_out_of_the_root() {
    let (folder, root) = folder(&[("a.txt", "inside")]);
    for (link, target) in [("file", "../secret"), ("up", ".."), ("dangling", "../new"), ("alias", "a.txt")] {
        std::os::unix::fs::symlink(target, folder.path().join("root").join(link)).unwrap();
    }
    let absolute = folder.path().join("secret").display().to_string();
    for path in
        ["../secret", "../root2/secret", "../new", &absolute, "file", "up/secret", "dangling", "x/../../new"]
    {
        assert_has(root.read_file().call(json!({"path": path})).await.unwrap_err(), "outside the root");
        assert_has(
            root.write_file().call(json!({"path": path, "content": "x"})).await.unwrap_err(),
            "outside the root",
        );
    }
    assert!(!folder.path().join("new").exists());
    assert_has(root.search_files().call(json!({"word": "outside"})).await.unwrap(), "No line of 2 files");
    assert_eq!(root.read_file().call(json!({"path": "alias"})).await.unwrap(), "inside");
}

#[tokio::test]
async fn a_long_file_is_cut_with_its_full_size_and_read_by_range() {
    let long: String = (1..=1000).map(|n| format!("linha é {n:011}\n")).collect();
    let (_folder, root) = folder(&[("long", &long), ("wide", &"ã".repeat(9000))]);
    let read = async |arguments| root.read_file().call(arguments).await;

    let notice = "00400\n[Cut at 8000 characters: these are lines 1-400. The file has 1000 lines and 21000 bytes. \
                  Go on with start_line 401.]";
    assert!(read(json!({"path": "long", "end_line": null})).await.unwrap().ends_with(notice));
    let range = read(json!({"path": "long", "start_line": 999, "end_line": -1})).await.unwrap();
    assert_eq!(range, "linha é 00000000999\nlinha é 00000001000\n[Lines 999-1000. The file has 1000 lines.]");
    assert_has(read(json!({"path": "long", "start_line": 1001})).await.unwrap_err(), "long has 1000 lines");
    let wide = read(json!({"path": "wide"})).await.unwrap();
    assert_eq!(wide.matches('ã').count(), 8000);
    assert_has(wide, "1 line and 18000 bytes");
}

#[tokio::test]
async fn files_are_read_listed_and_searched_as_people_save_them() {
    let files =
        [("win.txt", "\u{feff}um\r\nPREÇO: 5\r\n"), ("a/empty", ""), ("photo", "\0\0"), (".env", "preço")];
    let (_folder, root) = folder(&files);
    let read = async |path: &str| root.read_file().call(json!({"path": path})).await;
    assert_eq!(read("win.txt").await.unwrap(), "um\nPREÇO: 5");
    assert_eq!(read("a/empty").await.unwrap(), "a/empty is empty.");
    assert_has(read("photo").await.unwrap_err(), "not UTF-8 text");
    assert_has(read("a").await.unwrap_err(), "not a file");
    assert_has(read("nope").await.unwrap_err(), "The files are: a/empty, photo, win.txt.");
    assert_eq!(
        root.list_files().call(json!({})).await.unwrap(),
        "There are 3 files, from biggest to smallest:\nwin.txt: 2 lines, 18 bytes (the biggest file)\n\
         photo: 2 bytes\na/empty: 0 lines, 0 bytes (the smallest file)"
    );
    assert_has(
        root.search_files().call(json!({"word": "EMPTY"})).await.unwrap(),
        "a/empty: its name matches",
    );
    let named = root.search_files().call(json!({"word": "win.txt"})).await.unwrap();
    assert_has(named, "win.txt: its name matches. It begins:\n    um\n    PREÇO: 5");
    assert_eq!(
        root.search_files().call(json!({"word": "preço"})).await.unwrap(),
        "win.txt, line 2: PREÇO: 5\n[Skipped 1 file that could not be read as text.]"
    );
}

#[cfg(unix)]
#[tokio::test]
async fn hidden_files_are_out_of_reach_unless_allowed() {
    let (folder, root) =
        folder(&[(".env", "KEY=1"), (".git/config", "KEY=2"), ("app/.env", "KEY=3"), ("a.txt", "")]);
    std::os::unix::fs::symlink(".env", folder.path().join("root/link")).unwrap();
    let absolute = folder.path().join("root/.env").display().to_string();
    for path in [".env", "./.env", "app/../.env", "app/.env", ".git/config", "link", &absolute, ".new/file"] {
        assert_has(root.read_file().call(json!({"path": path})).await.unwrap_err(), "is hidden");
        assert_has(
            root.write_file().call(json!({"path": path, "content": ""})).await.unwrap_err(),
            "is hidden",
        );
    }
    assert_has(root.search_files().call(json!({"word": "KEY"})).await.unwrap(), "No line of 1 file");
    assert_eq!(
        root.read_file().call(json!({"path": "./app/../a.txt"})).await.unwrap(),
        "./app/../a.txt is empty."
    );

    let allowed = root.allow_hidden(true);
    assert_eq!(allowed.read_file().call(json!({"path": ".env"})).await.unwrap(), "KEY=1");
    assert_has(
        allowed.search_files().call(json!({"word": "KEY"})).await.unwrap(),
        ".git/config, line 1: KEY=2",
    );
    let chosen = Root::new(folder.path().join("root/.git")).unwrap();
    assert_eq!(chosen.read_file().call(json!({"path": "config"})).await.unwrap(), "KEY=2");
}

#[tokio::test]
async fn a_word_is_found_once_wherever_it_stands_in_a_very_long_line() {
    for before in [1_100_000, (1 << 20) - 4, (1 << 20) - 100] {
        let (_folder, root) =
            folder(&[("wide", &format!("{} AÇÃO yy{}\nação\n", "x".repeat(before), "y".repeat(200)))]);
        let found = root.search_files().call(json!({"word": "ação"})).await.unwrap();
        let [first, second] = found.lines().collect::<Vec<_>>()[..] else { panic!("{found}") };
        assert!(first.starts_with("wide, line 1: x") && first.contains(" AÇÃO yy"), "{first}");
        assert_eq!(second, "wide, line 2: ação");
    }
}

#[tokio::test]
async fn write_file_creates_folders_and_replaces() {
    let (folder, root) = folder(&[("a", "")]);
    for content in ["first, and longer", "second"] {
        root.write_file().call(json!({"path": "new/b.txt", "content": content})).await.unwrap();
        assert_eq!(fs::read_to_string(folder.path().join("root/new/b.txt")).unwrap(), content);
    }
    assert_eq!(fs::read_dir(folder.path().join("root/new")).unwrap().count(), 1);
}
