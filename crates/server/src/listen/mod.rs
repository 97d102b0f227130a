//! Accepts connections, within the process's limit on open files.

mod connection;
mod seats;
mod tls;

use std::{io, sync::Arc, time::Duration};

use axum::Router;
use socket2::SockRef;
use tokio::{net::TcpListener, sync::watch};

use self::{connection::Patience, seats::Seats};
pub use self::{connection::Transport, tls::Certificate};

const MAX_CONNECTIONS: u64 = 8192;
/// For the ledger, the weights, adapters that are loaded later, and the runtime.
const RESERVED_FILES: u64 = 128;
/// Connections that the system holds until they are accepted. Past it, a client tries again only a second later.
const BACKLOG: i32 = 4096;

/// A port that takes connections.
pub struct Listener {
    pub(crate) socket: TcpListener,
    pub(crate) limits: Limits,
    pub(crate) certificate: Option<Arc<Certificate>>,
}

impl Listener {
    /// Its connections will run on the runtime that calls this.
    pub fn new(bound: std::net::TcpListener, certificate: Option<Arc<Certificate>>) -> io::Result<Self> {
        bound.set_nonblocking(true)?;
        SockRef::from(&bound).listen(BACKLOG)?;
        Ok(Self { socket: TcpListener::from_std(bound)?, limits: Limits::of_this_process()?, certificate })
    }
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub num_connections: u32,
    pub patience: Patience,
}

impl Limits {
    /// Raises the limit on open files as far as it helps, and the system allows. The usual 1,024 is only a default.
    pub fn of_this_process() -> io::Result<Self> {
        let num_files = rlimit::increase_nofile_limit(MAX_CONNECTIONS + RESERVED_FILES)?;
        let num_connections = num_files.saturating_sub(RESERVED_FILES).max(num_files / 2);
        Ok(Self {
            num_connections: num_connections.min(MAX_CONNECTIONS) as u32,
            // Neither 30 nor 60 seconds, at which scrapers and probes would meet a connection as it closes.
            patience: Patience { head: Duration::from_secs(40), stall: Duration::from_secs(120) },
        })
    }
}

/// Once `stop` has ended, it closes the port, and returns when the last reply has.
pub async fn serve(
    listener: TcpListener,
    certificate: Option<Arc<Certificate>>,
    routes: Router,
    limits: Limits,
    stop: impl Future<Output = ()>,
) {
    let (seats, is_stopping) = (Seats::new(limits.num_connections), watch::Sender::new(false));
    let acceptor = certificate.clone().map(Certificate::acceptor);
    let following = certificate.map(|certificate| tokio::spawn(certificate.follow()));
    let accepting = async {
        loop {
            match listener.accept().await {
                Ok((stream, client)) => {
                    let (seat, routes) = (seats.take(client.ip()).await, routes.clone());
                    tokio::spawn(connection::serve(
                        stream,
                        acceptor.clone(),
                        seat,
                        routes,
                        limits.patience,
                        is_stopping.subscribe(),
                    ));
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                // Something else has taken the files that were meant for connections.
                Err(error) => {
                    tracing::debug!("cannot accept a connection: {error}");
                    seats.evict();
                    tokio::time::sleep(Duration::from_millis(5)).await;
                }
            }
        }
    };
    tokio::select! {
        () = accepting => {}
        () = stop => {}
    }
    drop(listener);
    following.inspect(|task| task.abort());
    is_stopping.send_replace(true);
    seats.all_free().await;
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, net::SocketAddr};

    use axum::{
        body::{Body, Bytes},
        routing::{get, post},
    };
    use futures::{FutureExt, StreamExt, stream};
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpStream,
        sync::mpsc,
        time::{sleep, timeout},
    };

    use super::*;

    const HANG: Duration = Duration::from_secs(60);
    const SHORT: Duration = Duration::from_millis(300);
    const NEVER: Patience = Patience { head: Duration::from_secs(600), stall: Duration::from_secs(600) };

    /// The receiver hears of each endless reply that is given up.
    async fn start(num_connections: u32, patience: Patience) -> (SocketAddr, mpsc::UnboundedReceiver<()>) {
        struct Alarm(mpsc::UnboundedSender<()>);
        impl Drop for Alarm {
            fn drop(&mut self) {
                let _ = self.0.send(());
            }
        }
        let (sender, given_up) = mpsc::unbounded_channel();
        let endless = move || {
            let alarm = Alarm(sender.clone());
            let chunks = stream::repeat(Bytes::from(vec![0; 1 << 16])).inspect(move |_| _ = &alarm);
            async { Body::from_stream(chunks.map(Ok::<_, Infallible>)) }
        };
        let routes = Router::new()
            .route("/echo", post(async |body: Bytes| body))
            .route(
                "/slow",
                post(async |body: Bytes| {
                    sleep(4 * SHORT).await;
                    body
                }),
            )
            .route("/endless", get(endless));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        tokio::spawn(serve(
            listener,
            None,
            routes,
            Limits { num_connections, patience },
            std::future::pending(),
        ));
        (address, given_up)
    }

    async fn send(address: SocketAddr, text: &str) -> TcpStream {
        let mut stream = TcpStream::connect(address).await.unwrap();
        stream.write_all(text.as_bytes()).await.unwrap();
        stream
    }

    async fn read_until_closed(mut stream: TcpStream) -> String {
        let mut text = String::new();
        // A reset closes it as well.
        let _ = timeout(HANG, stream.read_to_string(&mut text)).await.expect("it is never closed");
        text
    }

    fn request(route: &str) -> String {
        format!("POST {route} HTTP/1.1\r\nconnection: close\r\ncontent-length: 2\r\n\r\nhi")
    }

    const KEPT_ALIVE: &str = "POST /echo HTTP/1.1\r\ncontent-length: 2\r\n\r\nhi";
    const HALF_HEAD: &str = "POST /echo HTTP/1.1\r\nconte";
    const HALF_BODY: &str = "POST /echo HTTP/1.1\r\ncontent-length: 2\r\n\r\nh";
    const NEVER_READ: &str = "GET /endless HTTP/1.1\r\n\r\n";

    #[tokio::test]
    async fn a_client_is_waited_for_only_so_long_and_the_server_for_ever() {
        let (address, mut given_up) = start(9, Patience { head: 3 * SHORT, stall: SHORT }).await;
        let mut streams = Vec::new();
        for text in ["", HALF_HEAD, KEPT_ALIVE, &request("/slow")] {
            streams.push(send(address, text).await);
        }
        let _unread = send(address, NEVER_READ).await;
        let mut dripping = send(address, HALF_HEAD).await;
        let drip = async {
            while dripping.write_all(b"n").await.is_ok() {
                sleep(SHORT / 10).await;
            }
        };
        timeout(HANG, drip).await.expect("a byte at a time keeps it open");
        let replies = futures::future::join_all(streams.into_iter().map(read_until_closed)).await;
        assert_eq!(Vec::from_iter(replies.iter().map(|it| it.ends_with("hi"))), [false, false, true, true]);
        timeout(HANG, given_up.recv()).await.expect("a reply that nobody reads is kept");
    }

    #[tokio::test]
    async fn connections_that_wait_for_their_client_give_way_and_those_that_are_served_do_not() {
        let crowd = async |text| {
            let (address, _given_up) = start(4, NEVER).await;
            let served = send(address, &request("/slow")).await;
            let mut crowd = Vec::new();
            for _ in 0..8 {
                crowd.push(send(address, text).await);
            }
            let newcomer = send(address, &request("/echo")).await;
            for stream in [newcomer, served] {
                assert!(read_until_closed(stream).await.ends_with("hi"), "beside {text:?}");
            }
        };
        futures::future::join_all(["", HALF_HEAD, HALF_BODY, KEPT_ALIVE, NEVER_READ].map(crowd)).await;
    }

    #[tokio::test]
    async fn a_client_that_is_never_idle_for_long_gives_way_too() {
        let (address, _given_up) = start(1, NEVER).await;
        let mut restless = send(address, KEPT_ALIVE).await;
        let newcomer = send(address, &request("/echo")).await;
        let keep_asking = async {
            while restless.read(&mut [0; 1024]).await.is_ok_and(|num_read| num_read > 0) {
                let _ = restless.write_all(KEPT_ALIVE.as_bytes()).await;
            }
        };
        timeout(HANG, keep_asking).await.expect("it keeps the only seat");
        assert!(read_until_closed(newcomer).await.ends_with("hi"));
    }

    #[tokio::test]
    async fn the_address_with_most_connections_waiting_gives_way_first() {
        let seats = Seats::new(3);
        let mut taken = Vec::new();
        for last in [1, 2, 2] {
            let seat = seats.take([192, 0, 2, last].into()).await;
            taken.push((seat.wait(), seat));
        }
        sleep(SHORT).await;
        seats.evict();
        let is_evicted = taken.iter().map(|(_, seat)| seat.evicted().now_or_never().is_some());
        assert_eq!(Vec::from_iter(is_evicted), [false, true, false]);
    }
}
