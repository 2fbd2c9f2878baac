//! Aeron IPC: two client processes and a C media driver in shared mode.
//!
//! Each end claims in place on an exclusive publication and polls the image directly. Those calls
//! go straight to the C library, so that no wrapper's cost is counted as Aeron's.

use std::ffi::{CStr, CString, c_void};
use std::marker::PhantomData;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rusteron_media_driver::bindings::{
    AERON_PUBLICATION_CLOSED, aeron_buffer_claim_commit, aeron_buffer_claim_t, aeron_exclusive_publication_t,
    aeron_exclusive_publication_try_claim, aeron_header_t, aeron_image_poll, aeron_image_t,
    aeron_threading_mode_t, aeron_version_text,
};
use rusteron_media_driver::{
    Aeron, AeronContext, AeronDriver, AeronDriverContext, AeronExclusivePublication, AeronImage,
    AeronSubscription, Handlers,
};
use serde_json::Value;

use crate::Options;
use crate::far_end::Child;
use crate::measure::{self, Endpoint, Idle};
use crate::work::{Checker, Record, Writer};

const PING_STREAM: i32 = 1;
const PONG_STREAM: i32 = 2;
/// The largest that Aeron allows, so that no record is fragmented.
const MTU_BYTES: usize = 65504;
const SETUP_TIMEOUT: Duration = Duration::from_secs(10);

struct Client<R> {
    publication: *mut aeron_exclusive_publication_t,
    image: *mut aeron_image_t,
    batch_records: usize,
    idle: Idle,
    record: PhantomData<R>,
    /// What the two pointers point into.
    _owners: (AeronImage, AeronSubscription, AeronExclusivePublication, Aeron),
}

impl<R> Client<R> {
    fn connect(options: &Options, dir: &CString, outgoing: i32, incoming: i32) -> Result<Self> {
        let context = AeronContext::new()?;
        context.set_dir(dir)?;
        context.set_pre_touch_mapped_memory(true)?;
        let aeron = Aeron::new(&context)?;
        aeron.start()?;
        let subscription = aeron
            .async_add_subscription(c"aeron:ipc", incoming, Handlers::NONE, Handlers::NONE)?
            .poll_blocking(SETUP_TIMEOUT)?;
        // The publication of each of several subscribers only tells the writer that it is there.
        let is_writer = outgoing == PONG_STREAM;
        let channel =
            if is_writer || options.subscribers == 1 { c"aeron:ipc" } else { c"aeron:ipc?term-length=1m" };
        let publication =
            aeron.async_add_exclusive_publication(channel, outgoing)?.poll_blocking(SETUP_TIMEOUT)?;
        let images = if is_writer { options.subscribers } else { 1 };
        while (subscription.image_count()? as usize) < images || !publication.is_connected() {
            std::thread::yield_now();
        }
        let image = subscription.image_at_index(0).context("the image has gone")?;
        Ok(Self {
            publication: publication.get_inner(),
            image: image.get_inner(),
            batch_records: options.batch_records(),
            idle: options.idle,
            record: PhantomData,
            _owners: (image, subscription, publication, aeron),
        })
    }
}

/// # Safety
///
/// `checker` is a `&mut Checker`, and `buffer` a fragment of `length` bytes.
unsafe extern "C-unwind" fn on_fragment<R: Record>(
    checker: *mut c_void,
    buffer: *const u8,
    length: usize,
    _: *mut aeron_header_t,
) {
    assert_eq!(length, size_of::<R>());
    // SAFETY: the caller's promise, and Aeron aligns a payload to 32 bytes.
    unsafe { (*checker.cast::<Checker>()).check(std::slice::from_raw_parts(buffer.cast(), R::WORDS)) }
}

impl<R: Record> Endpoint for Client<R> {
    fn send(&mut self, count: usize, writer: &mut Writer) -> Result<()> {
        let mut claim = aeron_buffer_claim_t {
            frame_header: std::ptr::null_mut(),
            data: std::ptr::null_mut(),
            length: 0,
        };
        for _ in 0..count {
            loop {
                // SAFETY: `_owners` keeps the publication open, and only this thread uses it.
                let position = unsafe {
                    aeron_exclusive_publication_try_claim(self.publication, size_of::<R>(), &mut claim)
                };
                if position > 0 {
                    break;
                }
                ensure!(position > AERON_PUBLICATION_CLOSED.into(), "try_claim returned {position}");
                self.idle.once();
            }
            // SAFETY: the claim is one record long, aligned to 32 bytes, and ours until the commit.
            unsafe {
                writer.fill(std::slice::from_raw_parts_mut(claim.data.cast(), R::WORDS));
                aeron_buffer_claim_commit(&mut claim);
            }
        }
        Ok(())
    }

    fn receive(&mut self, checker: &mut Checker) -> Result<()> {
        let checker = std::ptr::from_mut(checker).cast();
        loop {
            // SAFETY: `_owners` keeps the image open, and the handler gets the checker it expects.
            let fragments =
                unsafe { aeron_image_poll(self.image, Some(on_fragment::<R>), checker, self.batch_records) };
            ensure!(fragments >= 0, "the image cannot be polled");
            if fragments > 0 {
                return Ok(());
            }
            self.idle.once();
        }
    }
}

/// The version of the C library, which the lock file does not show.
pub fn version() -> &'static str {
    // SAFETY: Aeron returns a string constant.
    let text = unsafe { CStr::from_ptr(aeron_version_text()) };
    text.to_str().unwrap_or("unknown")
}

fn drive(options: &Options, dir: &CString) -> Result<()> {
    let context = AeronDriverContext::new()?;
    context.set_dir(dir)?;
    context.set_threading_mode(aeron_threading_mode_t::AERON_THREADING_MODE_SHARED)?;
    context.set_ipc_term_buffer_length(options.buffer_bytes)?;
    context.set_ipc_mtu_length(MTU_BYTES)?;
    context.set_term_buffer_sparse_file(false)?;
    if options.driver_yields {
        context.set_shared_idle_strategy(c"yield")?;
    }
    let driver = AeronDriver::new(&context)?;
    driver.start(true)?;
    loop {
        driver.main_idle_strategy(driver.main_do_work()?);
    }
}

pub fn run<R: Record>(options: &Options) -> Result<Value> {
    let scratch = tempfile::tempdir_in("/dev/shm")?;
    let dir = CString::new(format!("{}/aeron", scratch.path().display()))?;
    let _driver = Child::fork(|| drive(options, &dir))?;
    let far = Child::fork(|| {
        measure::far(options, Client::<R>::connect(options, &dir, PONG_STREAM, PING_STREAM)?)
    })?;
    let subscribe = || Client::<R>::connect(options, &dir, PING_STREAM, PONG_STREAM);
    let others = measure::fork_subscribers(options, subscribe)?;
    let mut end = subscribe()?;
    let report = measure::near(options, &mut end);
    drop((far, others));
    report
}
