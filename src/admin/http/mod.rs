//! The HTTP listener: probes and metrics for anyone who can reach it, the status page for console users.

mod exposition;
mod labelled;
mod metrics;
mod readiness;
mod status;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::*;
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;

use self::labelled::LabelledTenants;
use crate::postgres::net::Peer;
use crate::proxy::auth::LoginLimiter;
use crate::proxy::state::State;
use crate::util::run_blocking_limited;

type Response = hyper::Response<String>;

/// Past this the oldest connection is closed, so that silent ones cannot keep a probe out.
const MAX_CONNECTIONS: usize = 128;
/// For a whole connection, which carries one request.
const TIME_LIMIT: Duration = Duration::from_secs(15);
const MAX_REQUEST: usize = 32 * 1024;
/// How many pages of metrics or status may be rendered at once.
const MAX_RENDERS: usize = 2;

const TEXT: &str = "text/plain; charset=utf-8";
const SCRIPT: &str = "text/javascript; charset=utf-8";
const POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

struct HttpService {
    state: Arc<State>,
    labelled: Mutex<LabelledTenants>,
    connections: LoginLimiter,
    renders: Arc<Semaphore>,
}

pub(crate) async fn serve(state: Arc<State>, listener: TcpListener) {
    let (labelled, connections) = Default::default();
    let service =
        Arc::new(HttpService { state, labelled, connections, renders: Semaphore::new(MAX_RENDERS).into() });
    loop {
        match listener.accept().await {
            Ok((stream, from)) => drop(tokio::spawn(service.clone().converse(stream, Peer::Tcp(from)))),
            // Most likely there is no descriptor to spare just now.
            Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
        }
    }
}

impl HttpService {
    async fn converse(self: Arc<Self>, stream: TcpStream, peer: Peer) {
        let mut ticket = self.connections.enter(MAX_CONNECTIONS);
        let service = service_fn(|request| async { Ok::<_, Infallible>(self.answer(request, peer).await) });
        let mut http = http1::Builder::new();
        http.keep_alive(false).half_close(true).max_buf_size(MAX_REQUEST);
        tokio::select! {
            _ = tokio::time::timeout(TIME_LIMIT, http.serve_connection(TokioIo::new(stream), service)) => {}
            () = ticket.evicted() => {}
        }
    }

    async fn answer(self: &Arc<Self>, request: Request<Incoming>, peer: Peer) -> Response {
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            let refusal = plain(StatusCode::METHOD_NOT_ALLOWED, "everything here is read-only");
            return with_header(refusal, header::ALLOW, "GET, HEAD");
        }
        let login = request.headers().get(header::AUTHORIZATION);
        match request.uri().path() {
            "/healthz" => plain(StatusCode::OK, "alive"),
            "/readyz" => match readiness::check(&self.state) {
                Ok(()) => plain(StatusCode::OK, "ready"),
                Err(reason) => plain(StatusCode::SERVICE_UNAVAILABLE, &reason.to_string()),
            },
            "/metrics" => {
                self.render(exposition::CONTENT_TYPE, |service| {
                    metrics::render(&service.state, &service.labelled)
                })
                .await
            }
            "/status.css" => page("text/css; charset=utf-8", include_str!("status/page.css")),
            "/status.js" => page(SCRIPT, include_str!("status/page.js")),
            "/plots.js" => page(SCRIPT, include_str!("status/plots.js")),
            "/text.js" => page(SCRIPT, include_str!("status/text.js")),
            "/" | "/status.json" if !self.admits(login, peer).await => {
                let refusal = plain(StatusCode::UNAUTHORIZED, "log in as an admin or monitor user");
                // The page's script says so itself. A challenge would have the browser ask for a password.
                if login.is_some() && request.headers().contains_key("x-requested-with") {
                    return refusal;
                }
                with_header(refusal, header::WWW_AUTHENTICATE, "Basic realm=\"Landlord\", charset=\"UTF-8\"")
            }
            "/" => page("text/html; charset=utf-8", include_str!("status/page.html")),
            "/status.json" => {
                let query = request.uri().query().unwrap_or_default().to_owned();
                self.render("application/json", move |service| status::render(&service.state, &query)).await
            }
            _ => plain(StatusCode::NOT_FOUND, "try /, /healthz, /readyz or /metrics"),
        }
    }

    async fn admits(&self, authorization: Option<&HeaderValue>, peer: Peer) -> bool {
        let Some((name, password)) = authorization.and_then(basic_login) else { return false };
        let directory = self.state.published.directory();
        let user = self.state.auth.verify_password(&directory, &name, &password, peer).await;
        let admitted = user.is_some_and(|user| user.console_access().is_some());
        if !admitted && self.state.auth.limiter.may_log().is_some() {
            tracing::warn!(%peer, user = %format_args!("{name:.63}"), "refused a login to the status page");
        }
        admitted
    }

    async fn render(
        self: &Arc<Self>,
        content_type: &'static str,
        make: impl FnOnce(&Self) -> String + Send + 'static,
    ) -> Response {
        let service = self.clone();
        match run_blocking_limited(&self.renders, move || make(&service)).await {
            Some(body) => page(content_type, body),
            None => plain(StatusCode::SERVICE_UNAVAILABLE, "shutting down"),
        }
    }
}

fn basic_login(authorization: &HeaderValue) -> Option<(String, String)> {
    let (scheme, encoded) = authorization.to_str().ok()?.split_once(' ')?;
    let decoded = String::from_utf8(BASE64_STANDARD.decode(encoded.trim()).ok()?).ok()?;
    let (name, password) = decoded.split_once(':')?;
    scheme.eq_ignore_ascii_case("basic").then(|| (name.to_owned(), password.to_owned()))
}

fn page(content_type: &'static str, body: impl Into<String>) -> Response {
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::CACHE_CONTROL, "no-store"),
        (header::CONTENT_SECURITY_POLICY, POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    headers
        .into_iter()
        .fold(Response::new(body.into()), |response, (name, value)| with_header(response, name, value))
}

fn plain(status: StatusCode, line: &str) -> Response {
    let mut response = page(TEXT, format!("{line}\n"));
    *response.status_mut() = status;
    response
}

fn with_header(mut response: Response, name: header::HeaderName, value: &'static str) -> Response {
    response.headers_mut().insert(name, HeaderValue::from_static(value));
    response
}
