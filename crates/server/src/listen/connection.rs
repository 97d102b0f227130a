//! HTTP on one connection, which tells its seat whenever it waits for the client.

use std::{
    convert::Infallible,
    io::{self, IoSlice},
    pin::{Pin, pin},
    sync::{Arc, Mutex, PoisonError},
    task::{Context, Poll, ready},
    time::Duration,
};

use axum::Router;
use futures::FutureExt;
use hyper::{
    Request, StatusCode,
    body::{Body, Frame, Incoming, SizeHint},
    header::{CONNECTION, HeaderValue},
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    sync::watch,
    time::Sleep,
};

use tokio_rustls::{TlsAcceptor, server::TlsStream};

use super::seats::{Seat, Wait};
use crate::error::ApiError;

/// Of a request's line and headers together. Every open connection may hold as much.
const MAX_HEAD_BYTES: usize = 32 << 10;

/// How long a client is waited for. The server's routes time a request's body.
#[derive(Clone, Copy)]
pub struct Patience {
    /// For a request's whole head, from the connection's start or the last reply's end.
    pub head: Duration,
    /// For a client to take more of its reply, or to be reachable. Its request keeps a reservation until then.
    pub stall: Duration,
}

/// Once `is_stopping`, it ends after the reply that is under way.
pub async fn serve(
    stream: TcpStream,
    acceptor: Option<TlsAcceptor>,
    seat: Seat,
    routes: Router,
    patience: Patience,
    mut is_stopping: watch::Receiver<bool>,
) {
    // A socket that cannot be tuned still works.
    let _ = tune(&stream, patience.stall);
    let seat = Arc::new(seat);
    let socket = Socket { stream, seat: seat.clone(), stall: None, patience: patience.stall };
    let Some(acceptor) = acceptor else {
        return speak_http(socket, Transport::Plain, seat, routes, patience, is_stopping).await;
    };
    let wait = seat.wait();
    let opened = tokio::select! {
        opened = tokio::time::timeout(patience.head, open(socket, acceptor)) => opened,
        () = seat.evicted() => return,
        _ = is_stopping.wait_for(|&it| it) => return,
    };
    drop(wait);
    match opened {
        Ok(Ok(Opened::Secure(socket))) => {
            speak_http(socket, Transport::Tls, seat, routes, patience, is_stopping).await
        }
        Ok(Ok(Opened::Local(socket))) => {
            speak_http(socket, Transport::Plain, seat, routes, patience, is_stopping).await
        }
        Ok(Ok(Opened::Exposed(socket))) => {
            let refusal = async || {
                ApiError::new(
                    StatusCode::BAD_REQUEST,
                    "https_required",
                    "this server speaks TLS; use https://",
                )
            };
            speak_http(socket, Transport::Plain, seat, Router::new().fallback(refusal), patience, is_stopping)
                .await
        }
        Ok(Err(_)) | Err(_) => {}
    }
}

/// How a request arrived. Each has it as an extension.
#[derive(Clone, Copy, PartialEq)]
pub enum Transport {
    Plain,
    Tls,
}

/// A connection to a server that has a certificate.
enum Opened {
    Secure(Box<TlsStream<Socket>>),
    /// Plain, from this machine. Its commands and probes know the server by no name that a certificate has.
    Local(Socket),
    /// Plain, from elsewhere.
    Exposed(Socket),
}

async fn open(socket: Socket, acceptor: TlsAcceptor) -> io::Result<Opened> {
    const HANDSHAKE: u8 = 22;
    let mut first = [0];
    socket.stream.peek(&mut first).await?;
    Ok(match first {
        [HANDSHAKE] => Opened::Secure(acceptor.accept(socket).await?.into()),
        _ if socket.stream.peer_addr()?.ip() == socket.stream.local_addr()?.ip() => Opened::Local(socket),
        _ => Opened::Exposed(socket),
    })
}

async fn speak_http(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    transport: Transport,
    seat: Arc<Seat>,
    routes: Router,
    patience: Patience,
    mut is_stopping: watch::Receiver<bool>,
) {
    let routes = TowerToHyperService::new(routes);
    let idle = Arc::new(Mutex::new(Some(seat.wait())));
    let service = service_fn(|mut request: Request<Incoming>| {
        request.extensions_mut().insert(transport);
        let busy = Busy::new(seat.clone(), idle.clone());
        let request =
            request.map(|body| Guarded { guard: (!body.is_end_stream()).then(|| seat.wait()), body });
        // If the client has already left, hyper drops this without polling it, and the request would have no record.
        let mut reply = Box::pin(routes.call(request));
        let early_reply = reply.as_mut().now_or_never();
        async move {
            let mut reply = match early_reply {
                Some(reply) => reply?,
                None => reply.await?,
            };
            // A client that always sends its next request within the grace would keep its seat for ever.
            if busy.seat.are_all_taken() {
                reply.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(reply.map(|body| Guarded { body, guard: Some(busy) }))
        }
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(patience.head).max_header_size(MAX_HEAD_BYTES);
    let mut connection =
        pin!(http.max_buf_size(2 * MAX_HEAD_BYTES).serve_connection(TokioIo::new(socket), service));
    let mut stopping = pin!(is_stopping.wait_for(|&it| it).map(drop).fuse());
    loop {
        // An error here is the client's, and its request's record already shows it.
        tokio::select! {
            _ = connection.as_mut() => return,
            () = seat.evicted() => return,
            () = stopping.as_mut() => connection.as_mut().graceful_shutdown(),
        }
    }
}

fn tune(stream: &TcpStream, stall: Duration) -> io::Result<()> {
    // Without this, the system holds each streamed token back for up to 40 ms.
    stream.set_nodelay(true)?;
    let socket = SockRef::from(stream);
    #[cfg(target_os = "linux")]
    socket.set_tcp_user_timeout(Some(stall))?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(stall / 2))
}

/// Lasts from a request's head to its reply's end. Outside that, the connection waits for another request.
struct Busy {
    seat: Arc<Seat>,
    idle: Arc<Mutex<Option<Wait>>>,
}

impl Busy {
    fn new(seat: Arc<Seat>, idle: Arc<Mutex<Option<Wait>>>) -> Self {
        *idle.lock().unwrap_or_else(PoisonError::into_inner) = None;
        Self { seat, idle }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        *self.idle.lock().unwrap_or_else(PoisonError::into_inner) = Some(self.seat.wait());
    }
}

/// A body that holds a guard until it has ended or is dropped.
struct Guarded<B, G> {
    body: B,
    guard: Option<G>,
}

impl<B: Body + Unpin, G: Unpin> Body for Guarded<B, G> {
    type Data = B::Data;
    type Error = B::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<Result<Frame<B::Data>, B::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        if frame.is_none() || self.body.is_end_stream() {
            self.guard = None;
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// A stream whose writes fail once they have been blocked for too long.
struct Socket {
    stream: TcpStream,
    seat: Arc<Seat>,
    stall: Option<(Pin<Box<Sleep>>, Wait)>,
    patience: Duration,
}

impl Drop for Socket {
    fn drop(&mut self) {
        // Or the system would keep the megabytes that the client has not taken.
        if self.stall.is_some() {
            let _ = SockRef::from(&self.stream).set_linger(Some(Duration::ZERO));
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let Self { stream, seat, stall, patience } = self.get_mut();
        if let Poll::Ready(written) = Pin::new(stream).poll_write_vectored(context, parts) {
            *stall = None;
            return Poll::Ready(written);
        }
        let (deadline, _) =
            stall.get_or_insert_with(|| (Box::pin(tokio::time::sleep(*patience)), seat.wait()));
        deadline.poll_unpin(context).map(|()| Err(io::ErrorKind::TimedOut.into()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
