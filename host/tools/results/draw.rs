//! Draws the figure: a line for each cell, with a bar for the first series, a marker for each of
//! the others, and a stroke at the ceiling. Shapes are not ordered, so nothing joins the lines.

use super::printable;
use anyhow::Result;
use plotters::{
    coord::Shift,
    prelude::*,
    style::text_anchor::{HPos, Pos, VPos},
};

pub struct Figure {
    pub title: String,
    pub subtitle: String,
    pub unit: &'static str,
    pub series: Vec<String>,
    pub groups: Vec<Group>,
}

pub struct Group {
    pub title: String,
    pub cells: Vec<Cell>,
}

pub struct Cell {
    pub label: String,
    /// By the index of the series, in rising order.
    pub values: Vec<(usize, f64)>,
    pub ceiling: Option<f64>,
    /// The first series' share of the ceiling.
    pub percent: Option<f64>,
    /// Why there is no bar.
    pub remark: String,
}

impl Figure {
    pub fn cells(&self) -> impl Iterator<Item = &Cell> {
        self.groups.iter().flat_map(|group| &group.cells)
    }
}

const BAR: RGBColor = RGBColor(0xb5, 0xd4, 0xee);
const BAR_END: RGBColor = RGBColor(0x00, 0x5a, 0xa0);
const GRID: RGBColor = RGBColor(0xe2, 0xe2, 0xe2);
const INK: RGBColor = RGBColor(0x22, 0x22, 0x22);
const FAINT: RGBColor = RGBColor(0x66, 0x66, 0x66);
/// The counts of colours and of outlines have no common factor, so every pairing comes once.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0xd5, 0x5e, 0x00),
    RGBColor(0x00, 0x9e, 0x73),
    RGBColor(0x7b, 0x32, 0x94),
    RGBColor(0xe6, 0x9f, 0x00),
    RGBColor(0xcc, 0x3d, 0x8a),
    RGBColor(0x55, 0x55, 0x55),
    RGBColor(0x8c, 0x56, 0x2b),
];
const OUTLINES: [&[Point]; 5] = [
    &[(0, -4), (4, 0), (0, 4), (-4, 0)],
    &[(0, -4), (4, 3), (-4, 3)],
    &[(-3, -3), (3, -3), (3, 3), (-3, 3)],
    &[(0, 4), (4, -3), (-4, -3)],
    &[(-4, -4), (4, 4), (4, -4), (-4, 4)],
];
pub const MAX_SERIES: usize = 1 + COLOURS.len() * OUTLINES.len();

const MARGIN: i32 = 16;
const LINE: i32 = 22;
const LABEL_WIDTH: i32 = 110;
const AXIS_WIDTH: i32 = 380;
const PANEL_WIDTH: i32 = LABEL_WIDTH + AXIS_WIDTH + 70;
/// With more lines than this the figure has two panels.
const LINES_IN_ONE_PANEL: usize = 24;
/// A generous mean, for want of the viewer's font.
const CHARACTER_WIDTH: i32 = 7;

type Point = (i32, i32);

#[derive(Clone, Copy)]
enum Line<'a> {
    Heading(&'a str),
    Cell(&'a Cell),
}

pub fn draw(figure: &Figure) -> Result<String> {
    let panels = panels(figure);
    let width = panels.len() as i32 * PANEL_WIDTH + 2 * MARGIN;
    let legend = legend(figure, width);
    let top = legend.last().map_or(0, |(_, (_, y))| *y) + 2 * LINE;
    let lines = panels.iter().map(Vec::len).max().unwrap_or(0) as i32;
    let height = top + (lines + 2) * LINE + MARGIN;

    let mut svg = String::new();
    {
        let area = SVGBackend::with_string(&mut svg, (width as u32, height as u32));
        let canvas = Canvas::new(area.into_drawing_area(), figure);
        canvas.area.fill(&WHITE)?;
        let room = width - 2 * MARGIN;
        canvas.text(
            &shorten(&figure.title, room * 2 / 3),
            (MARGIN, 24),
            Style::TITLE,
        )?;
        canvas.text(&shorten(&figure.subtitle, room), (MARGIN, 46), Style::NOTE)?;
        for (series, (name, (x, y))) in legend.into_iter().enumerate() {
            match series {
                0 => canvas.bar((x, y), x + 16)?,
                _ if series < figure.series.len() => canvas.marker(series, (x + 10, y))?,
                _ => canvas.ceiling((x + 10, y))?,
            }
            canvas.text(&name, (x + 22, y), Style::PLAIN)?;
        }
        for (index, lines) in (0..).zip(&panels) {
            canvas.panel(lines, (MARGIN + index * PANEL_WIDTH, top), figure.unit)?;
        }
        canvas.area.present()?;
    }
    Ok(svg)
}

/// The lines of each panel. A group that is cut in two has its heading in both.
fn panels(figure: &Figure) -> Vec<Vec<Line<'_>>> {
    let total = figure.groups.len() + figure.cells().count();
    let half = if total > LINES_IN_ONE_PANEL {
        total.div_ceil(2)
    } else {
        total
    };
    let (mut left, mut right) = (Vec::new(), Vec::new());
    for group in &figure.groups {
        let room = if right.is_empty() {
            half.saturating_sub(left.len() + 1)
        } else {
            0
        };
        // Two lines more or less are better than a stub of a group.
        let cut = match group.cells.len() {
            all if all <= room + 2 && room > 0 => all,
            _ if room <= 2 => 0,
            _ => room,
        };
        let (first, second) = group.cells.split_at(cut);
        for (panel, cells) in [(&mut left, first), (&mut right, second)] {
            panel.extend(cells.first().map(|_| Line::Heading(&group.title)));
            panel.extend(cells.iter().map(Line::Cell));
        }
    }
    [left, right]
        .into_iter()
        .filter(|panel| !panel.is_empty())
        .collect()
}

/// The name and the place of each series' key, and then of the ceiling's.
fn legend(figure: &Figure, width: i32) -> Vec<(String, Point)> {
    let has_ceiling = figure.cells().any(|cell| cell.ceiling.is_some());
    let names = figure.series.iter().map(String::as_str);
    let (mut x, mut y) = (MARGIN, 72);
    let keys = names.chain(has_ceiling.then_some("ceiling")).map(|name| {
        let name = shorten(name, PANEL_WIDTH - 40);
        let extent = 40 + CHARACTER_WIDTH * name.chars().count() as i32;
        if x + extent > width - MARGIN {
            (x, y) = (MARGIN, y + LINE);
        }
        x += extent;
        (name, (x - extent, y))
    });
    keys.collect()
}

fn shorten(text: &str, pixels: i32) -> String {
    let text = printable(text);
    match text.char_indices().nth((pixels / CHARACTER_WIDTH) as usize) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

/// The size, weight, colour and alignment of a text.
#[derive(Clone, Copy)]
struct Style(i32, FontStyle, RGBColor, HPos);

impl Style {
    const TITLE: Self = Self(22, FontStyle::Bold, INK, HPos::Left);
    const HEADING: Self = Self(15, FontStyle::Bold, INK, HPos::Left);
    const PLAIN: Self = Self(15, FontStyle::Normal, INK, HPos::Left);
    const NOTE: Self = Self(14, FontStyle::Normal, FAINT, HPos::Left);
    const LABEL: Self = Self(14, FontStyle::Normal, INK, HPos::Right);
    const TICK: Self = Self(14, FontStyle::Normal, FAINT, HPos::Center);
}

struct Canvas<'a> {
    area: DrawingArea<SVGBackend<'a>, Shift>,
    /// The value at the end of the axis.
    limit: f64,
}

impl<'a> Canvas<'a> {
    fn new(area: DrawingArea<SVGBackend<'a>, Shift>, figure: &Figure) -> Self {
        let values = figure.cells().flat_map(|cell| {
            let values = cell.values.iter().map(|(_, value)| *value);
            values.chain(cell.ceiling)
        });
        let limit = values.fold(1e-6, f64::max).min(1e300) * 1.02;
        Self { area, limit }
    }

    fn x_of(&self, origin: i32, value: f64) -> i32 {
        origin + ((value / self.limit).min(1.0) * f64::from(AXIS_WIDTH)).round() as i32
    }

    fn panel(&self, lines: &[Line], (left, top): Point, unit: &str) -> Result<()> {
        let (origin, bottom) = (left + LABEL_WIDTH, top + lines.len() as i32 * LINE);
        let axis: plotters::coord::types::RangedCoordf64 = (0.0..self.limit).into();
        for tick in axis.key_points(7) {
            let x = self.x_of(origin, tick);
            self.area
                .draw(&PathElement::new([(x, top), (x, bottom)], GRID))?;
            let label = shorten(&(tick as f32).to_string(), 60);
            self.text(&label, (x, top - 10), Style::TICK)?;
            self.text(&label, (x, bottom + 10), Style::TICK)?;
        }
        self.text(unit, (origin + AXIS_WIDTH / 2, bottom + 30), Style::TICK)?;
        if lines
            .iter()
            .any(|line| matches!(line, Line::Cell(cell) if cell.percent.is_some()))
        {
            self.text(
                "of ceiling",
                (origin + AXIS_WIDTH + 24, top + LINE / 2),
                Style::TICK,
            )?;
        }
        for (index, line) in (0..).zip(lines) {
            let y = top + index * LINE + LINE / 2;
            match line {
                Line::Heading(title) => {
                    self.text(&shorten(title, AXIS_WIDTH), (left, y + 2), Style::HEADING)?;
                }
                Line::Cell(cell) => self.cell(cell, (origin, y))?,
            }
        }
        Ok(())
    }

    fn cell(&self, cell: &Cell, (origin, y): Point) -> Result<()> {
        self.text(&cell.label, (origin - 8, y), Style::LABEL)?;
        self.text(
            &shorten(&cell.remark, AXIS_WIDTH),
            (origin + 4, y),
            Style::NOTE,
        )?;
        if let Some(ceiling) = cell.ceiling {
            self.ceiling((self.x_of(origin, ceiling), y))?;
        }
        for &(series, value) in &cell.values {
            let x = self.x_of(origin, value);
            match series {
                0 => self.bar((origin, y), x)?,
                // Series take turns on three levels, so that equal values stay visible.
                _ => self.marker(series, (x, y + [0, -5, 5][(series - 1) % 3]))?,
            }
        }
        if let Some(percent) = cell.percent {
            let end = origin + AXIS_WIDTH + 40;
            self.text(&format!("{percent:.0}%"), (end, y), Style::LABEL)?;
        }
        Ok(())
    }

    fn bar(&self, (start, y): Point, end: i32) -> Result<()> {
        for (from, colour) in [(start, BAR), (start.max(end - 2), BAR_END)] {
            self.area.draw(&Rectangle::new(
                [(from, y - 8), (end, y + 8)],
                colour.filled(),
            ))?;
        }
        Ok(())
    }

    fn marker(&self, series: usize, (x, y): Point) -> Result<()> {
        let outline = OUTLINES[(series - 1) % OUTLINES.len()].iter();
        let corners: Vec<_> = outline.map(|(dx, dy)| (x + dx, y + dy)).collect();
        let colour = COLOURS[(series - 1) % COLOURS.len()];
        Ok(self.area.draw(&Polygon::new(corners, colour.filled()))?)
    }

    fn ceiling(&self, (x, y): Point) -> Result<()> {
        let stroke = [(x, y - LINE / 2 + 1), (x, y + LINE / 2 - 1)];
        Ok(self
            .area
            .draw(&PathElement::new(stroke, BLACK.stroke_width(2)))?)
    }

    fn text(&self, text: &str, at: Point, Style(size, weight, colour, align): Style) -> Result<()> {
        let font = ("sans-serif", size, weight).into_font().color(&colour);
        if !text.is_empty() {
            self.area
                .draw_text(text, &font.pos(Pos::new(align, VPos::Center)), at)?;
        }
        Ok(())
    }
}
