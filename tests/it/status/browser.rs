//! Headless Chromium, driven through its debugging pipe.

use std::process::Stdio;

use rustix::process::geteuid;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdout, Command};

use crate::support::*;

/// Chromium reads commands on descriptor 3 and answers on 4. It exits when the pipe closes.
const THROUGH_PIPES: &str = "exec \"$0\" \"$@\" 3<&0 4>&1 </dev/null >/dev/null 2>&1";

pub struct Browser {
    process: Child,
    replies: BufReader<ChildStdout>,
    session: Value,
    last_id: u64,
    _profile: TempDir,
}

impl Browser {
    pub async fn open(url: &str) -> Browser {
        let (mut chromium, profile) = (Command::new("sh"), TempDir::new().unwrap());
        chromium.args(["-c", THROUGH_PIPES]).arg(std::env::var_os("CHROMIUM").unwrap_or("chromium".into()));
        chromium.args(["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]);
        chromium.args(["--disable-background-networking", "--disable-component-update", "--no-proxy-server"]);
        chromium
            .args(["--remote-debugging-pipe", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]);
        chromium.args(geteuid().is_root().then_some("--no-sandbox"));
        chromium.arg(format!("--user-data-dir={}", profile.path().display()));
        let mut process =
            chromium.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let replies = BufReader::new(process.stdout.take().unwrap());
        let mut browser = Browser { process, replies, session: Value::Null, last_id: 0, _profile: profile };
        let page = browser.call("Target.createTarget", json!({ "url": url })).await;
        let attach = json!({ "targetId": page["targetId"], "flatten": true });
        browser.session = browser.call("Target.attachToTarget", attach).await["sessionId"].take();
        browser
    }

    async fn call(&mut self, method: &str, params: Value) -> Value {
        self.last_id += 1;
        let mut command = json!({ "id": self.last_id, "method": method, "params": params });
        if !self.session.is_null() {
            command["sessionId"] = self.session.clone();
        }
        self.process.stdin.as_mut().unwrap().write_all(format!("{command}\0").as_bytes()).await.unwrap();
        loop {
            let mut reply = Vec::new();
            within(method, self.replies.read_until(0, &mut reply)).await.unwrap();
            assert_eq!(reply.pop(), Some(0), "Chromium has exited");
            let mut reply: Value = serde_json::from_slice(&reply).unwrap();
            if reply["id"] == self.last_id {
                return reply["result"].take();
            }
        }
    }

    /// Null if it throws.
    pub async fn evaluate(&mut self, script: &str) -> Value {
        let params = json!({ "expression": script, "returnByValue": true });
        self.call("Runtime.evaluate", params).await["result"]["value"].take()
    }

    pub async fn text(&mut self, selector: &str) -> String {
        let text = self.evaluate(&format!("document.querySelector('{selector}').innerText")).await;
        text.as_str().unwrap_or_default().to_owned()
    }

    pub async fn until_it_says(&mut self, selector: &str, text: &str) {
        eventually(&format!("{selector} says {text:?}"), async || self.text(selector).await.contains(text))
            .await;
    }

    pub async fn type_into(&mut self, selector: &str, text: &str) {
        self.evaluate(&format!("document.querySelector('{selector}').focus()")).await;
        self.call("Input.insertText", json!({ "text": text })).await;
    }

    pub async fn resize(&mut self, width: u32) {
        let screen = json!({ "width": width, "height": 800, "deviceScaleFactor": 1, "mobile": false });
        self.call("Emulation.setDeviceMetricsOverride", screen).await;
    }
}
