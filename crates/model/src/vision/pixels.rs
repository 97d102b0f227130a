//! Decoding, resizing and cutting an image, as transformers' processors do.

use std::io::Cursor;

use candle_core::{Device, Tensor};
use fast_image_resize::{
    FilterType, ResizeAlg, ResizeOptions, Resizer,
    images::{TypedImage, TypedImageRef},
    pixels::U8x3,
};
use image::{DynamicImage, ImageDecoder, ImageReader, Rgb, RgbImage, imageops, metadata::Orientation};
use pavio_kernels::Coordinates;
use serde::Deserialize;

use super::{Colours, Geometry};

/// Above a phone camera's.
pub const MAX_PIXELS: usize = 64_000_000;
/// Of the longer side to the shorter, as Qwen's processor has it.
const MAX_ASPECT_RATIO: usize = 200;

#[derive(Debug, thiserror::Error)]
pub enum ImageError {
    #[error("it is not a whole PNG, JPEG, WebP or GIF image ({0}); convert it to one of those")]
    Unreadable(#[from] image::ImageError),
    #[error("it has {} by {} pixels, and the limit is {MAX_PIXELS} in all; scale it down", .0.width, .0.height)]
    Large(Size),
    #[error("one of its sides is too many times the other; crop it")]
    Narrow,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    pub height: usize,
    pub width: usize,
}

impl Size {
    pub(super) fn square(side: usize) -> Self {
        Self { height: side, width: side }
    }

    fn of((width, height): (u32, u32)) -> Self {
        Self { height: height as usize, width: width as usize }
    }

    pub fn area(self) -> usize {
        self.height * self.width
    }

    pub(super) fn map(self, change: impl Fn(usize) -> usize) -> Self {
        Self { height: change(self.height), width: change(self.width) }
    }

    pub(super) fn divided(self, divisor: usize) -> Self {
        self.map(|side| side / divisor)
    }
}

/// As Pillow numbers them.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "u8")]
pub struct Filter(FilterType);

impl TryFrom<u8> for Filter {
    type Error = &'static str;

    fn try_from(number: u8) -> Result<Self, Self::Error> {
        match number {
            1 => Ok(Self(FilterType::Lanczos3)),
            2 => Ok(Self(FilterType::Bilinear)),
            3 => Ok(Self(FilterType::CatmullRom)),
            _ => Err("Pavio has Lanczos (1), bilinear (2) and bicubic (3)"),
        }
    }
}

/// With the turn that a camera has noted.
fn open(bytes: &[u8]) -> Result<(impl ImageDecoder, Orientation), ImageError> {
    let reader =
        ImageReader::new(Cursor::new(bytes)).with_guessed_format().map_err(image::ImageError::from)?;
    let mut decoder = reader.into_decoder()?;
    let size = Size::of(decoder.dimensions());
    if size.area() > MAX_PIXELS {
        return Err(ImageError::Large(size));
    }
    if size.area() == 0 || size.height.max(size.width) > MAX_ASPECT_RATIO * size.height.min(size.width) {
        return Err(ImageError::Narrow);
    }
    let orientation = decoder.orientation()?;
    Ok((decoder, orientation))
}

/// Upright. It reads only the header.
pub fn measure(bytes: &[u8]) -> Result<Size, ImageError> {
    let (decoder, orientation) = open(bytes)?;
    let (width, height) = decoder.dimensions();
    Ok(Size::of(match orientation {
        Orientation::Rotate90
        | Orientation::Rotate270
        | Orientation::Rotate90FlipH
        | Orientation::Rotate270FlipH => (height, width),
        _ => (width, height),
    }))
}

/// Upright, and on white where it is transparent. Of an animation, the first frame.
pub fn decode(bytes: &[u8]) -> Result<RgbImage, ImageError> {
    let (decoder, orientation) = open(bytes)?;
    let mut image = DynamicImage::from_decoder(decoder)?;
    image.apply_orientation(orientation);
    if !image.color().has_alpha() {
        return Ok(image.into_rgb8());
    }
    let image = image.into_rgba8();
    Ok(RgbImage::from_fn(image.width(), image.height(), |x, y| {
        let [red, green, blue, alpha] = image.get_pixel(x, y).0.map(u32::from);
        Rgb([red, green, blue].map(|colour| ((colour * alpha + 255 * (255 - alpha) + 127) / 255) as u8))
    }))
}

pub fn blank(size: Size) -> RgbImage {
    RgbImage::new(size.width as u32, size.height as u32)
}

/// First its width and then its height, since each pass rounds.
pub fn resize(image: RgbImage, size: Size, filter: Filter) -> RgbImage {
    let between = Size { height: image.height() as usize, ..size };
    [between, size].into_iter().fold(image, |image, size| resize_once(image, size, filter))
}

fn resize_once(image: RgbImage, size: Size, Filter(filter): Filter) -> RgbImage {
    const WHOLE: &str = "an image has all its pixels";
    if Size::of(image.dimensions()) == size {
        return image;
    }
    let mut resized = blank(size);
    let source = TypedImageRef::<U8x3>::from_buffer(image.width(), image.height(), &image).expect(WHOLE);
    let mut target = TypedImage::from_buffer(resized.width(), resized.height(), &mut resized).expect(WHOLE);
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
    Resizer::new().resize_typed(&source, &mut target, &options).expect("nothing is cropped");
    resized
}

/// Row by row. They divide the image.
pub fn tiles(image: &RgbImage, tile: Size) -> Vec<RgbImage> {
    let row = |top| (0..image.width()).step_by(tile.width).map(move |left| (left, top));
    let corners = (0..image.height()).step_by(tile.height).flat_map(row);
    corners
        .map(|(left, top)| {
            imageops::crop_imm(image, left, top, tile.width as u32, tile.height as u32).to_image()
        })
        .collect()
}

/// A view's patches. Those of one token are neighbours, and both they and the tokens go row by row.
pub struct Patches {
    /// In patches.
    pub(super) grid: Size,
    /// Each one's row, then its column.
    pub(super) coordinates: Vec<Coordinates>,
    /// For each patch, by row, then column, then colour.
    values: Vec<f32>,
}

impl Patches {
    pub(super) fn of(
        view: &RgbImage,
        Geometry { patch_size, merge, .. }: Geometry,
        colours: &Colours,
    ) -> Self {
        let cells = |Size { height, width }| {
            (0..height).flat_map(move |row| (0..width).map(move |column| (row, column)))
        };
        let inside = |(row, column): (usize, usize), side: usize| {
            cells(Size::square(side)).map(move |(down, right)| (row * side + down, column * side + right))
        };
        let grid = Size::of(view.dimensions()).divided(patch_size);
        let patches = Vec::from_iter(cells(grid.divided(merge)).flat_map(|token| inside(token, merge)));
        let pixels = patches.iter().flat_map(|&patch| inside(patch, patch_size));
        let values =
            pixels.flat_map(|(y, x)| colours.normalise(view.get_pixel(x as u32, y as u32).0)).collect();
        Self {
            grid,
            coordinates: patches.iter().map(|&(row, column)| [row as u32, column as u32, 0]).collect(),
            values,
        }
    }

    /// `[patches, pixels * colours]`.
    pub(super) fn values(&self) -> candle_core::Result<Tensor> {
        Tensor::from_slice(&self.values, (self.coordinates.len(), ()), &Device::Cpu)
    }

    /// For each patch, the row of `table` that `index` makes of its row and its column.
    pub(super) fn look_up(
        &self,
        table: &Tensor,
        index: impl Fn(usize, usize) -> usize,
    ) -> candle_core::Result<Tensor> {
        let indices =
            self.coordinates.iter().map(|&[row, column, _]| index(row as usize, column as usize) as u32);
        table.index_select(&Tensor::from_iter(indices, &Device::Cpu)?, 0)
    }
}

impl Colours {
    fn normalise(&self, pixel: [u8; 3]) -> [f32; 3] {
        std::array::from_fn(|colour| {
            let value = f32::from(pixel[colour]) * if self.do_rescale { self.rescale_factor } else { 1.0 };
            if self.do_normalize { (value - self.image_mean[colour]) / self.image_std[colour] } else { value }
        })
    }
}
