//! The library through its public API, against a scripted server on a local port.

mod approvals;
mod cost;
mod declared_tools;
mod faults;
mod files;
mod memory;
mod protocols;
mod recovery;
mod server;
mod writer;
