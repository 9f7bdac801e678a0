"""Draws labeled grids of samples side by side."""

from collections.abc import Mapping, Sequence

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

# In pixels.
CELL_SIZE = 84
CELL_PITCH = CELL_SIZE + 2
MARGIN = 20
LABEL_WIDTH = 100
TITLE_HEIGHT = 36
LINE_HEIGHT = 24
FONT_SIZE = 17


def draw_image_grid(
    panels: Mapping[str, Tensor], row_labels: Sequence[str], table: Sequence[Sequence[str]]
) -> Image.Image:
    """Return a grayscale image with one grid for each of `panels`, and the text of `table` below them.

    `panels` maps a title to samples of shape (row_count * column_count, 1, 28, 28) in [-1, 1], in row-major order.
    """
    column_count = len(next(iter(panels.values()))) // len(row_labels)
    panel_width, left, top = column_count * CELL_PITCH + MARGIN, MARGIN + LABEL_WIDTH, MARGIN + TITLE_HEIGHT
    table_top = top + len(row_labels) * CELL_PITCH + MARGIN
    image = Image.new("L", (left + len(panels) * panel_width, table_top + len(table) * LINE_HEIGHT + MARGIN), 255)
    canvas, font = ImageDraw.Draw(image), ImageFont.load_default(FONT_SIZE)

    for row, label in enumerate(row_labels):
        canvas.text((MARGIN, top + row * CELL_PITCH + CELL_SIZE // 2), label, font=font, anchor="lm", fill=0)
    for panel_index, (title, samples) in enumerate(panels.items()):
        panel_left = left + panel_index * panel_width
        canvas.text((panel_left, MARGIN), title, font=font, fill=0)
        for index, sample in enumerate(((samples.float().cpu() + 1) * 127.5).clamp(0, 255).round().byte()):
            row, column = divmod(index, column_count)
            tile = Image.fromarray(sample[0].numpy()).resize((CELL_SIZE, CELL_SIZE), Image.Resampling.NEAREST)
            image.paste(tile, (panel_left + column * CELL_PITCH, top + row * CELL_PITCH))
    for row, cells in enumerate(table):
        for column, cell in enumerate(cells):
            canvas.text((left + column * panel_width // 2, table_top + row * LINE_HEIGHT), cell, font=font, fill=0)
    return image
