//! `hf:owner/name`, against a hub on the loopback interface that serves the tiny checkpoints.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use tefra_models::Hub;

use super::*;

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// In the head of a reply whose connection breaks at the end of its body.
const BREAKS: &str = "\r\nX-Breaks: yes";

/// The head of a reply that is never sent.
const HANGS_UP: &str = "";

/// Changes the head or the body of a reply, given the request's first line. `SELF` stands for the hub's address.
type Fault = fn(&str, &mut String, &mut Vec<u8>);

/// A hub and a cache for it.
struct Served {
    hub: Hub,
    endpoint: String,
    cache: TempDir,
    /// The head of every request so far.
    requests: Arc<Mutex<Vec<String>>>,
}

impl Served {
    fn new(fault: Fault) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (cache, requests) = (tempfile::tempdir().unwrap(), Arc::new(Mutex::new(Vec::new())));
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let hub = Hub::new(&endpoint, cache.path());
        let seen = requests.clone();
        std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| answer(&stream, fault, &seen)));
        Self { hub, endpoint, cache, requests }
    }

    fn open(&self, name: &str) -> tefra::Result<Pretrained> {
        Pretrained::open_with(name, &self.hub, &device())
    }

    /// Another hub, with this one's cache.
    fn beside(&self, fault: Fault) -> Self {
        let other = Self::new(fault);
        Self { hub: Hub::new(&other.endpoint, self.cache.path()), ..other }
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.requests.lock().unwrap())
    }
}

/// As on the real hub, `old/NAME` has moved to `tiny/NAME`, and weights are described by a redirect to their store.
fn answer(mut stream: &TcpStream, fault: Fault, requests: &Mutex<Vec<String>>) {
    let lines: Vec<_> =
        BufReader::new(stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    requests.lock().unwrap().push(lines.join("\n"));
    let path = lines[0].split(' ').nth(1).unwrap();
    let parts: Vec<_> = path.splitn(6, '/').collect();
    let (owner, name, file) = (parts[1], parts[2], parts[5]);
    let (mut head, mut body) = match fs::read(tiny_folder(name).join(file)) {
        _ if lines.iter().any(|line| line.ends_with("Bearer stale")) => ("401 Unauthorized".into(), Vec::new()),
        _ if owner == "old" => (format!("307 Moved\r\nLocation: {}", path.replace("old", "tiny")), Vec::new()),
        Err(_) => ("404 Not Found".into(), Vec::new()),
        Ok(contents) if owner == "tiny" && file.ends_with(".safetensors") => {
            let (store, hash, size) = (path.replace("tiny", "store"), crc32fast::hash(&contents), contents.len());
            let linked = format!("X-Linked-ETag: \"{hash:x}\"\r\nX-Linked-Size: {size}");
            (format!("302 Found\r\nLocation: {store}\r\nX-Repo-Commit: {COMMIT}\r\n{linked}"), Vec::new())
        }
        Ok(contents) => {
            (format!("200 OK\r\nX-Repo-Commit: {COMMIT}\r\nETag: \"{:x}\"", crc32fast::hash(&contents)), contents)
        }
    };
    let start =
        lines.iter().find_map(|line| line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse::<usize>().ok());
    if let Some(start) = start.filter(|_| head.starts_with("200")) {
        head = format!("206 Partial\r\nContent-Range: bytes {start}-{}/{}", body.len() - 1, body.len());
        body.drain(..start);
    }
    let length = body.len();
    fault(&lines[0], &mut head, &mut body);
    if head == HANGS_UP {
        return;
    }
    let head = head.replace("SELF", &stream.local_addr().unwrap().to_string());
    let length = if head.contains(BREAKS) { length } else { body.len() };
    let head = format!("HTTP/1.1 {head}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n");
    let body = if lines[0].starts_with("HEAD") { &[] } else { &body[..] };
    drop(stream.write_all(&[head.as_bytes(), body].concat()));
}

#[test]
fn a_model_is_fetched_once_into_the_usual_layout_and_then_opens_offline() {
    let mut served = Served::new(|_, _, _| {});
    served.hub = served.hub.token("secret");
    assert_eq!(next_logits(&served.open("hf:tiny/llama").unwrap(), "ab"), next_logits(&tiny("llama"), "ab"));
    assert!(served.take_requests().iter().all(|request| request.contains("Bearer secret")));
    let folder = served.cache.path().join("models--tiny--llama");
    assert_eq!(fs::read_to_string(folder.join("refs/main")).unwrap(), COMMIT);
    assert!(folder.join("snapshots").join(COMMIT).join("tokenizer.json").is_file());

    served.open("hf:tiny/llama").unwrap();
    assert_eq!(served.take_requests().len(), 1);
    served.hub = served.hub.offline(true);
    served.open("hf:tiny/llama").unwrap();
    assert_says(served.open("hf:tiny/gpt2"), &["hf:tiny/gpt2", "HF_HUB_OFFLINE"]);
    assert!(served.take_requests().is_empty());
}

#[test]
fn a_model_that_has_moved_is_followed_and_the_cache_serves_while_the_hub_is_down_or_refuses() {
    let served = Served::new(|_, _, _| {});
    served.open("hf:old/resnet").unwrap();
    let faults: [(Fault, _); 3] = [
        (|_, head, _| *head = "503 Service Unavailable\r\nRetry-After: 0".into(), "try again later"),
        (|_, head, _| *head = "401 Unauthorized".into(), "HF_TOKEN"),
        (|_, head, _| *head = "200 A page to sign in on".into(), "is HF_ENDPOINT a model hub?"),
    ];
    for (fault, expected) in faults {
        let down = served.beside(fault);
        assert_says(down.open("hf:old/gpt2"), &[expected]);
        assert_eq!(down.open("hf:old/resnet").unwrap().class_names().len(), 3);
    }
}

#[test]
fn a_redirect_to_a_whole_address_is_followed_and_the_token_stays_on_the_hub() {
    let mut served = Served::new(|_, head, _| *head = head.replace("Location: ", "Location: http://SELF"));
    served.hub = served.hub.token("secret");
    served.open("hf:old/resnet").unwrap();
    assert!(served.take_requests().iter().all(|request| request.contains("Bearer secret")));

    static ORIGINAL: OnceLock<String> = OnceLock::new();
    ORIGINAL.set(served.endpoint.clone()).unwrap();
    let mut mirror = Served::new(|line, head, _| {
        if line.starts_with("HEAD") {
            *head = format!("308 Moved\r\nLocation: {}{}", ORIGINAL.wait(), line.split(' ').nth(1).unwrap());
        }
    });
    mirror.hub = mirror.hub.token("secret");
    mirror.open("hf:tiny/resnet").unwrap();
    let requests = served.take_requests();
    assert!(!requests.is_empty() && !requests.concat().contains("secret"), "{requests:?}");
}

#[test]
fn a_file_is_noted_as_absent_only_if_this_commit_lacks_it() {
    fn without_weights(line: &str, head: &mut String, reason: &str) {
        if line.contains("model.safetensors") {
            *head = format!("404 Not Found\r\n{reason}");
        }
    }
    let faults: [(Fault, _); 2] = [
        (|line, head, _| without_weights(line, head, "X-Error-Code: RevisionNotFound"), "check the name"),
        (|line, head, _| without_weights(line, head, "X-Repo-Commit: abc"), "changed while"),
    ];
    for (fault, expected) in faults {
        let served = Served::new(|_, _, _| {});
        assert_says(served.beside(fault).open("hf:tiny/resnet"), &[expected]);
        served.open("hf:tiny/resnet").unwrap();
    }
}

#[test]
fn a_rate_limit_is_waited_out_and_a_connection_that_fails_is_made_again() {
    static REQUESTS: AtomicUsize = AtomicUsize::new(0);
    static LIMITED: OnceLock<Instant> = OnceLock::new();
    let served = Served::new(|line, head, _| {
        if LIMITED.get_or_init(Instant::now).elapsed().as_secs() < 2 {
            *head = "429 Too Many Requests\r\nRateLimit: \"resolvers\";r=0;t=1".into();
        } else if line.starts_with("GET /store") {
            match REQUESTS.fetch_add(1, Ordering::Relaxed) {
                0 => *head = HANGS_UP.into(),
                1 => *head = "408 Request Timeout\r\nRetry-After: 0".into(),
                _ => {}
            }
        }
    });
    served.open("hf:tiny/resnet").unwrap();
    // One is refused, one asks for the commit, and one describes the first file.
    assert_eq!(served.take_requests().iter().take_while(|request| request.starts_with("HEAD")).count(), 3);
}

#[cfg(target_os = "linux")]
#[test]
fn a_read_only_cache_serves_what_it_has_and_says_what_to_do_about_the_rest() {
    use std::process::Command;
    let served = Served::new(|_, _, _| {});
    served.open("hf:tiny/resnet").unwrap();
    let chmod =
        |mode| assert!(Command::new("chmod").args(["-R", mode]).arg(served.cache.path()).status().unwrap().success());
    chmod("a-w");
    let is_root = fs::create_dir(served.cache.path().join("probe")).is_ok();
    let newer = served.beside(|_, head, _| *head = head.replace(COMMIT, "abc"));
    let opened = [served.open("hf:tiny/resnet"), newer.open("hf:tiny/resnet"), served.open("hf:tiny/gpt2")];
    chmod("u+w");
    if is_root {
        // Root writes anywhere, so the test runs again in a process that has given up that right.
        let restricted = || {
            let mut command = Command::new("setpriv");
            command.args(["--bounding-set=-dac_override", "--inh-caps=-dac_override"]);
            command
        };
        let is_able = restricted().arg("true").status().is_ok_and(|status| status.success());
        if !is_able || std::env::var_os("TEFRA_TEST_ALONE").is_some() {
            return eprintln!("skipped: this user can write anywhere");
        }
        let mut again = restricted();
        again.arg(std::env::current_exe().unwrap()).args([std::thread::current().name().unwrap(), "--exact"]);
        let output = again.env("TEFRA_TEST_ALONE", "1").output().unwrap();
        return assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stdout));
    }
    let [same, older, uncached] = opened;
    assert_eq!([same, older].map(|model| model.unwrap().class_names().len()), [3, 3]);
    assert_says(uncached, &["models--tiny--gpt2", "cannot be written", "set HF_HUB_CACHE"]);
}

#[test]
fn a_name_from_the_user_or_the_hub_cannot_leave_the_cache() {
    let served = Served::new(|_, _, _| {});
    for name in ["hf:", "hf:../gpt2", "hf:tiny/gpt2/x", "hf:tiny/gpt2@../x", "hf:tiny--x/gpt2", "hf:tiny/gpt2?x"] {
        assert_says(served.open(name), &["expected hf:owner/name"]);
    }
    assert!(served.take_requests().is_empty());
    let faults: [(Fault, _); 2] = [
        (|_, head, _| *head = head.replace(COMMIT, "../../out"), "as its commit"),
        (|_, head, _| *head = head.replace("ETag: \"", "ETag: \"../../"), "as its hash"),
    ];
    for (fault, expected) in faults {
        let served = Served::new(fault);
        assert_says(served.open("hf:tiny/gpt2"), &[expected]);
        assert_eq!(fs::read_dir(&served.cache).unwrap().count(), 0);
    }
}

#[test]
fn a_wrong_download_or_a_refusal_is_an_error_and_leaves_no_file() {
    let faults: [(Fault, _); 5] = [
        (|line, _, body| body.truncate(if line.starts_with("GET") { 9 } else { usize::MAX }), "but 9 came"),
        (|_, head, _| *head = format!("200 OK\r\nX-Repo-Commit: {COMMIT}\r\nETag: {:064}", 0), "expected the SHA-256"),
        (|_, head, _| *head = "401 Unauthorized".into(), "HF_TOKEN"),
        (
            |_, head, _| *head = "403 Forbidden\r\nX-Error-Code: GatedRepo\r\nX-Error-Message: Not listed".into(),
            "(Not listed); the model is gated",
        ),
        (|_, head, _| *head = "404 Not Found".into(), "check the name"),
    ];
    for (fault, expected) in faults {
        let served = Served::new(fault);
        assert_says(served.open("hf:tiny/gpt2"), &[expected]);
        assert_eq!(fs::read_dir(served.cache.path().join("models--tiny--gpt2/blobs")).map_or(0, Iterator::count), 0);
    }
}

#[test]
fn a_busy_hub_is_asked_again_and_a_download_that_breaks_goes_on_from_there() {
    static REQUESTS: AtomicUsize = AtomicUsize::new(0);
    let served = Served::new(|line, head, body| {
        if REQUESTS.fetch_add(1, Ordering::Relaxed).is_multiple_of(3) {
            *head = "429 Too Many Requests\r\nRetry-After: 0".into();
        } else if line.starts_with("GET /store") {
            *head += BREAKS;
            body.truncate(8000);
        }
    });
    assert_eq!(next_logits(&served.open("hf:tiny/gpt2").unwrap(), "ab"), next_logits(&tiny("gpt2"), "ab"));
    assert!(
        served
            .take_requests()
            .iter()
            .any(|request| request.starts_with("GET /store") && request.contains("bytes=16000-"))
    );
}

#[test]
fn what_a_killed_download_left_is_used_if_it_is_right() {
    const SHA_256: &str = "dac58a3cec8df68318b2b3be7db05664e11714d08eb0be131ee3504336e976bb";
    let weights = fs::read(tiny_folder("gpt2").join("model.safetensors")).unwrap();
    for (left, downloads) in [(&weights[..5000], 1), (&weights[1..5001], 2)] {
        let served = Served::new(|_, head, _| {
            *head = head.replace("X-Linked-ETag", &format!("X-Linked-ETag: {SHA_256}\r\nX-Old"))
        });
        let blobs = served.cache.path().join("models--tiny--gpt2/blobs");
        fs::create_dir_all(&blobs).unwrap();
        fs::write(blobs.join(format!("{SHA_256}.incomplete")), left).unwrap();
        served.open("hf:tiny/gpt2").unwrap();
        let requests =
            Vec::from_iter(served.take_requests().into_iter().filter(|request| request.starts_with("GET /store")));
        assert!(requests.len() == downloads && requests[0].contains("bytes=5000-"), "{requests:?}");
        assert!(fs::read(blobs.join(SHA_256)).unwrap() == weights);
    }
}

#[test]
fn threads_share_one_download_and_a_damaged_copy_is_fetched_again() {
    let served = Served::new(|_, _, _| {});
    let downloads = || served.take_requests().iter().filter(|request| request.starts_with("GET /store")).count();
    std::thread::scope(|scope| {
        (0..3).for_each(|_| drop(scope.spawn(|| served.open("hf:tiny/gpt2").map(drop).unwrap())))
    });
    assert_eq!(downloads(), 1);
    for (name, again) in [("model.safetensors", 1), ("config.json", 0), ("tokenizer.json", 0)] {
        let path = served.cache.path().join("models--tiny--gpt2/snapshots").join(COMMIT).join(name);
        fs::write(&path, &fs::read(&path).unwrap()[..100]).unwrap();
        assert_eq!(next_logits(&served.open("hf:tiny/gpt2").unwrap(), "ab"), next_logits(&tiny("gpt2"), "ab"));
        assert_eq!(downloads(), again);
    }
}

#[test]
fn a_public_model_opens_despite_a_stale_token_and_at_a_pull_request() {
    let mut served = Served::new(|_, _, _| {});
    served.hub = served.hub.token("stale");
    served.open("hf:tiny/gpt2@refs/pr/1").unwrap();
    let requests = served.take_requests();
    assert!(requests[0].contains("/resolve/refs%2Fpr%2F1/config.json"), "{}", requests[0]);
    assert_eq!(requests.iter().filter(|request| request.contains("stale")).count(), 1);
    served.hub = served.hub.offline(true);
    served.open("hf:tiny/gpt2@refs/pr/1").unwrap();
    assert_says(served.open("hf:tiny/gpt2@refs/../x"), &["not a model's name"]);
}

#[test]
fn a_file_in_a_subfolder_is_fetched_and_then_opens_offline() {
    let mut served = Served::new(|_, _, _| {});
    let want = tiny("sentence-bert").embed_texts(["ok"]).unwrap();
    assert_eq!(served.open("hf:tiny/sentence-bert").unwrap().embed_texts(["ok"]).unwrap(), want);
    served.hub = served.hub.offline(true);
    assert_eq!(served.open("hf:tiny/sentence-bert").unwrap().embed_texts(["ok"]).unwrap(), want);
}
