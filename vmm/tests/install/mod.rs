//! What a new user meets: the packages, the host, its kernels and the manual.

mod hosts;
mod kernels;
mod manual;
mod packages;
mod user;
