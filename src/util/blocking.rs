//! Slow work, such as what grows with the number of tenants, on another thread than the queries.

use std::sync::Arc;

use tokio::sync::Semaphore;

/// `None` if the process is exiting.
pub(crate) async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    tokio::task::spawn_blocking(work).await.ok()
}

/// Waits for one of `turns` first. The thread holds it, since the work goes on if the caller gives up.
pub(crate) async fn aside_in_turn<T: Send + 'static>(
    turns: &Arc<Semaphore>,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let turn = turns.clone().acquire_owned().await.ok()?;
    aside(move || {
        let _turn = turn;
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
        let (turns, (finish, finished)) = (Arc::new(Semaphore::new(1)), std::sync::mpsc::channel::<()>());
        assert!(aside_in_turn(&turns, move || finished.recv()).now_or_never().is_none());
        assert_eq!(turns.available_permits(), 0);
        drop(finish);
        assert_eq!(aside_in_turn(&turns, || 1).await, Some(1));
    }
}
