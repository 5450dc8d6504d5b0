//! Runs the commands that the README and the pages of docs/ show, each in the place that it needs.

mod checkout;
mod desk;
pub mod home;
pub mod pages;
mod service;
