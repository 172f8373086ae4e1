//! Slow work, such as what grows with the number of tenants, on another thread than the queries.

use std::sync::Arc;

use tokio::sync::Semaphore;

/// `None` if the process is exiting.
pub(crate) async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    tokio::task::spawn_blocking(work).await.ok()
}

/// Takes one of `permits` first. The thread holds it, since the work goes on if the caller gives up.
pub(crate) async fn run_blocking_limited<T: Send + 'static>(
    permits: &Arc<Semaphore>,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let permit = permits.clone().acquire_owned().await.ok()?;
    run_blocking(move || {
        let _permit = permit;
        work()
    })
    .await
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn work_keeps_its_turn_after_the_caller_has_given_up() {
        let (permits, (finish, finished)) = (Arc::new(Semaphore::new(1)), std::sync::mpsc::channel::<()>());
        assert!(run_blocking_limited(&permits, move || finished.recv()).now_or_never().is_none());
        assert_eq!(permits.available_permits(), 0);
        drop(finish);
        assert_eq!(run_blocking_limited(&permits, || 1).await, Some(1));
    }
}
