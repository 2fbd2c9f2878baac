//! Draws the model and answers the keys. Only the visible lines are formatted.

use std::collections::HashSet;
use std::ops::ControlFlow;

use ratatui::Frame;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Style, Stylize};
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, Wrap};

use super::bottleneck::{self, Bottleneck, HELD_BACK_SHARE};
use super::cells::{Cells, HEADER, details, group_cells, member_cells, node_line, subscriber_cells};
use super::model::{Flow, Group, HISTORY, Model};
use super::rows::{self, GroupId, Order, Row};
use crate::table::{printable, stored_state};

const HISTORY_COLUMN: usize = 4;
/// A screen of this width has room for the totals.
const WIDE_COLUMNS: u16 = 120;
const VERDICT_LABEL: &str = "Bottleneck: ";

#[derive(Default)]
pub struct View {
    order: Order,
    unfolded: HashSet<GroupId>,
    /// The selected row. Drawing clamps it, and `first`, to the rows that exist.
    selected: usize,
    first: usize,
    page: usize,
    /// The selected row's group, and the row of its heading.
    selected_group: Option<(GroupId, usize)>,
}

impl View {
    pub fn press(&mut self, key: KeyEvent) -> ControlFlow<()> {
        let (page, selected) = (self.page, self.selected);
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return ControlFlow::Break(()),
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => {
                return ControlFlow::Break(());
            }
            KeyCode::Down | KeyCode::Char('j') => self.selected = selected.saturating_add(1),
            KeyCode::Up | KeyCode::Char('k') => self.selected = selected.saturating_sub(1),
            KeyCode::PageDown => self.selected = selected.saturating_add(page),
            KeyCode::PageUp => self.selected = selected.saturating_sub(page),
            KeyCode::Home | KeyCode::Char('g') => self.selected = 0,
            KeyCode::End | KeyCode::Char('G') => self.selected = usize::MAX,
            KeyCode::Char('s') => self.order = self.order.next(),
            KeyCode::Enter | KeyCode::Char(' ') => match self.selected_group.clone() {
                Some((group, heading)) if self.unfolded.remove(&group) => self.selected = heading,
                Some((group, _)) => _ = self.unfolded.insert(group),
                None => {}
            },
            _ => {}
        }
        ControlFlow::Continue(())
    }

    pub fn draw(&mut self, frame: &mut Frame<'_>, model: &Model) {
        let heights = [2, 1, 0, 2, 1].map(|height| match height {
            0 => Constraint::Fill(1),
            _ => Constraint::Length(height),
        });
        let [verdict, header, body, detail, keys] = Layout::vertical(heights).areas(frame.area());
        let found = bottleneck::find(model);
        frame.render_widget(
            Paragraph::new(verdict_lines(model, found.as_ref(), verdict.width.into())),
            verdict,
        );
        let columns = columns(body);
        let titles = HEADER.map(String::from);
        draw_cells(frame, header, &columns, titles, Style::new().reversed());

        let rows = rows::all(model, self.order, &self.unfolded);
        self.page = usize::from(body.height).max(1);
        self.selected = self.selected.min(rows.len().saturating_sub(1));
        self.first = (self.first.min(rows.len().saturating_sub(self.page)))
            .clamp(self.selected.saturating_sub(self.page - 1), self.selected);
        let visible = rows.iter().enumerate().skip(self.first);
        for ((index, (address, row)), area) in visible.zip(body.rows()) {
            draw_row(frame, area, &columns, address, row, found.as_ref());
            if index == self.selected {
                frame.render_widget("›".bold(), area);
                let text = Paragraph::new(printable(&details(address, row)));
                frame.render_widget(text.wrap(Wrap { trim: true }).dim(), detail);
            }
        }
        self.selected_group = rows.get(self.selected).and_then(|(address, row)| {
            let above = rows[..=self.selected].iter();
            let heading = above.map(|row| &row.1).rposition(|row| matches!(row, Row::Group(_)));
            Some((((*address).into(), row.group()?.key.clone()), heading?))
        });
        let help = format!(
            " q quit   ↑↓ PgUp PgDn move   Enter fold   s sort: {}   line {} of {}",
            self.order.name(),
            rows.len().min(self.selected + 1),
            rows.len(),
        );
        frame.render_widget(Paragraph::new(help).reversed(), keys);
    }
}

fn verdict_lines(model: &Model, found: Option<&Bottleneck<'_>>, width: usize) -> Vec<Line<'static>> {
    let groups = || model.watched().flat_map(|node| &node.groups);
    if let Some(found) = found {
        let [who, effect] =
            found.describe(width.saturating_sub(VERDICT_LABEL.len())).map(|text| printable(&text));
        let first = format!("{VERDICT_LABEL}{who}").red().bold();
        vec![first.into(), format!("            {effect}").into()]
    } else if groups().next().is_none() {
        vec!["Waiting for a node with a partition or a gate.".into()]
    } else if groups().all(|group| group.flow.rates.is_none()) {
        vec!["Measuring.".into()]
    } else {
        vec!["No consumer holds a watched writer back.".green().into()]
    }
}

/// The left edge and the width of each column. The name and the history share what is left over.
fn columns(body: Rect) -> Vec<Rect> {
    let total = if body.width >= WIDE_COLUMNS { 8 } else { 0 };
    let history = (body.width.saturating_sub(57 + 2 * total) / 3).min(HISTORY as u16);
    // Each width includes the space before its column.
    let widths = [8, 7, 8, history + 1, total, total, 8, 8, 5, 5].map(Constraint::Length);
    let mut columns =
        Layout::horizontal([Constraint::Fill(1)].into_iter().chain(widths)).split(body).to_vec();
    for column in &mut columns[1..] {
        (column.x, column.width) = (column.x + 1, column.width.saturating_sub(1));
    }
    columns
}

fn draw_cells(frame: &mut Frame<'_>, area: Rect, columns: &[Rect], cells: Cells, style: Style) {
    frame.buffer_mut().set_style(area, style);
    for (index, (cell, column)) in cells.into_iter().zip(columns).enumerate() {
        let line = match index {
            0 | 1 => Line::from(cell),
            _ => Line::from(cell).right_aligned(),
        };
        let place = Rect::new(column.x, area.y, column.width, area.height);
        let is_cut = line.width() > usize::from(place.width);
        frame.render_widget(line, place);
        if is_cut {
            frame.render_widget(Line::from("…").right_aligned(), place);
        }
    }
}

fn draw_row(
    frame: &mut Frame<'_>,
    area: Rect,
    columns: &[Rect],
    address: &str,
    row: &Row<'_>,
    found: Option<&Bottleneck<'_>>,
) {
    let history = usize::from(columns[HISTORY_COLUMN].width);
    let is_pressed =
        |group: &Group, flow: &Flow| !group.key.is_gate && flow.waiting_share() >= HELD_BACK_SHARE;
    let (cells, is_culprit, is_pressed, style) = match *row {
        Row::Node(node) => {
            let line = format!(" {}", printable(&node_line(node, area.width.into())));
            return frame.render_widget(line.cyan().bold(), area);
        }
        Row::Failed(cause) => {
            return frame.render_widget(printable(&format!(" {address}: {cause}")).red(), area);
        }
        Row::Stored(stored) => {
            let line = format!("  stored {}: {}", printable(&stored.name), stored_state(stored));
            return frame.render_widget(line.bold(), area);
        }
        Row::Checkpoint(_, wait) => return frame.render_widget(format!("    {wait}").yellow(), area),
        Row::Hidden(_, count) => {
            return frame.render_widget(format!("    … {count} more").dim(), area);
        }
        Row::Group(group) => {
            let reader = found.and_then(|found| found.reader);
            (
                group_cells(group, history),
                reader.is_some_and(|(_, gate)| std::ptr::eq(gate, group)),
                is_pressed(group, &group.flow),
                Style::new().bold(),
            )
        }
        Row::Subscriber(_, subscriber) => {
            let laggard = found.and_then(|found| found.subpartition.laggard());
            (
                subscriber_cells(subscriber),
                laggard.is_some_and(|it| std::ptr::eq(it, subscriber)),
                false,
                Style::new(),
            )
        }
        Row::Member(group, member) => (
            member_cells(group, member, history),
            found.is_some_and(|found| std::ptr::eq(found.subpartition, member)),
            is_pressed(group, &member.flow),
            Style::new(),
        ),
    };
    let style = match (is_culprit, is_pressed) {
        (true, _) => style.red(),
        (_, true) => style.yellow(),
        _ => style,
    };
    draw_cells(frame, area, columns, cells, style);
}
