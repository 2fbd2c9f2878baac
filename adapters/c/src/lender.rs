//! Keeps a borrow beside its owner, from one call to the next.

use std::ptr::NonNull;

use tidegate::{Claim, Output, Partition, Records};
use tidegate_binding::Source;

/// A type that lends out a part of itself.
pub(crate) trait Lends: 'static {
    type Loan<'a>;
}

impl Lends for Partition {
    type Loan<'a> = Claim<'a>;
}

impl Lends for Source {
    type Loan<'a> = (Records<'a>, &'a mut [Output]);
}

pub(crate) struct Lender<T: Lends> {
    /// It borrows `owner`. Its true lifetime ends when it is taken out, and no caller sees `'static`.
    loan: Option<T::Loan<'static>>,
    /// A box, held as a pointer so that moving it asserts nothing about the loan.
    owner: NonNull<T>,
}

impl<T: Lends> Lender<T> {
    pub(crate) fn new(owner: T) -> Self {
        Self { loan: None, owner: Box::leak(Box::new(owner)).into() }
    }

    #[inline]
    pub(crate) fn is_lent(&self) -> bool {
        self.loan.is_some()
    }

    /// The owner. A loan is dropped first.
    #[inline]
    pub(crate) fn owner(&mut self) -> &mut T {
        self.loan = None;
        // SAFETY: the box is alive, and with the loan gone nothing else refers to it.
        unsafe { self.owner.as_mut() }
    }

    /// Keeps the loan that `borrow` takes, if it takes one.
    #[inline]
    pub(crate) fn lend<R, E>(
        &mut self,
        borrow: impl for<'a> FnOnce(&'a mut T) -> Result<(Option<T::Loan<'a>>, R), E>,
    ) -> Result<R, E> {
        self.loan = None;
        // SAFETY: as in `owner`. `borrow` works for any lifetime, so the reference can leave it only in
        // the loan, which is dropped before the owner is used or dropped.
        let (loan, result) = borrow(unsafe { self.owner.as_mut() })?;
        self.loan = loan;
        Ok(result)
    }

    pub(crate) fn with_loan<R>(&self, read: impl for<'a> FnOnce(&T::Loan<'a>) -> R) -> Option<R> {
        self.loan.as_ref().map(read)
    }

    pub(crate) fn with_loan_mut<R>(
        &mut self,
        change: impl for<'a> FnOnce(&mut T::Loan<'a>) -> R,
    ) -> Option<R> {
        self.loan.as_mut().map(change)
    }

    #[inline]
    pub(crate) fn end_loan<R>(&mut self, end: impl for<'a> FnOnce(T::Loan<'a>) -> R) -> Option<R> {
        self.loan.take().map(end)
    }

    pub(crate) fn into_owner(self) -> T {
        let mut this = std::mem::ManuallyDrop::new(self);
        // SAFETY: the pointer came from a box, and `drop` does not run.
        *unsafe { Box::from_raw(this.owner()) }
    }
}

impl<T: Lends> Drop for Lender<T> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from a box, and is not used again.
        drop(unsafe { Box::from_raw(self.owner()) });
    }
}
