//! The library through its public API, against a scripted server on a local port.

mod approvals;
mod cost;
mod declared_tools;
mod digits;
mod faults;
mod files;
mod memory;
mod plain_loop;
mod protocols;
mod providers;
mod recovery;
mod server;
mod writer;
