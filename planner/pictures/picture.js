// Draw two dims of a stage as cells, each labelled with the ranks that hold it.

const SIDE = 320, LETTER = 6.2, LEAST_CELL = 10, MOST_NAMED = 24, FEW_RUNS = 4, MOST_RUNS = 10000;

function element(name, attributes = {}, ...children) {
  const isSvg = ["svg", "g", "rect", "text", "title", "path"].includes(name);
  const made = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", name) : document.createElement(name);
  for (const [key, value] of Object.entries(attributes)) made.setAttribute(key, value);
  made.append(...children);
  return made;
}

// A region reads [0:10, 4:7]. A dim with gaps has its runs in round brackets, at most `most` of them.
function regionText(region, most = FEW_RUNS) {
  const dimText = runs => {
    const texts = runs.slice(0, most).map(([start, stop]) => `${start}:${stop}`);
    if (runs.length > most) texts.splice(most - 1, 1, "...", runs.at(-1).join(":"));
    return runs.length > 1 ? `(${texts.join(", ")})` : (texts[0] ?? "0:0");
  };
  return `[${region.map(dimText).join(", ")}]`;
}

// Name the holders of a cell: 0,4 are replicas, and sum(0|1) are addends. The longest text that
// fits is used, so `0..` stands for rank 0 and others.
function holderTexts(stage, first, chosen) {
  const partial = stage.partials.map(([axis]) => axis);
  const cutting = stage.dims.flatMap(dim => dim.axes);
  const copying = range(stage.mesh.length).filter(axis => ![...partial, ...cutting].includes(axis));
  const [addends, copies] = [partial, copying].map(axes => product(axes.map(axis => stage.mesh[axis])));
  const some = (count, mark, textOf) =>
    range(Math.min(count, MOST_NAMED)).map(textOf).join(mark) + (count > MOST_NAMED ? `${mark}..` : "");
  const listed = some(addends, "|", addend =>
    some(copies, ",", copy => stage.ranks[first + stage.offsetOf(addend, partial) + stage.offsetOf(copy, copying)]),
  );
  const ops = [...new Set(stage.partials.map(([, op]) => op))].join();
  const one = `${chosen ?? stage.ranks[first]}`;
  return [ops ? `${ops}(${listed})` : listed, listed, addends * copies > 1 ? `${one}..` : one];
}

// Choose at most `most` segments of a dim, around `index`, and give each a size in pixels. Sizes
// follow the lengths, but none is too small for its label.
function bands(dim, most, index, extent) {
  const count = Math.min(dim.count, most);
  const first = Math.max(0, Math.min(dim.segmentAt(index) - (count >> 1), dim.count - count));
  const [low, high] = [dim.bounds[first], dim.bounds[first + count]];
  const shortest = Math.min(...range(count).map(at => dim.bounds[first + at + 1] - dim.bounds[first + at]));
  const least = shortest / (high - low) >= 1 / most ? 0 : extent / most;
  const edge = at => at * least + ((dim.bounds[first + at] - low) / (high - low)) * (extent - count * least);
  return range(count).map(at => ({
    block: dim.owner(first + at),
    run: [dim.bounds[first + at], dim.bounds[first + at + 1]],
    start: edge(at),
    size: edge(at + 1) - edge(at),
  }));
}

// Put a tick at every cut point, and write its index wherever there is room.
function ticks(line, across) {
  const points = [...line.map(band => [band.start, band.run[0]]), [line.at(-1).start + line.at(-1).size, line.at(-1).run[1]]];
  const room = across ? `${points.at(-1)[1]}`.length * LETTER + 6 : LEAST_CELL - 0.5;
  let last = -Infinity;
  return points.flatMap(([at, index], number) => {
    const mark = element("path", { d: across ? `M${at} -4V0` : `M-4 ${at}H0`, stroke: "currentColor" });
    const isEnd = number === points.length - 1;
    if (!isEnd && (at - last < room || points.at(-1)[0] - at < room)) return [mark];
    last = at;
    const place = across ? { x: at, y: -7, "text-anchor": "middle" } : { x: -6, y: at + 3, "text-anchor": "end" };
    return [mark, element("text", { ...place, fill: "currentColor" }, index)];
  });
}

function cell(stage, position, box, region, rank) {
  const own = stage.position(rank);
  const isChosen = own >= 0 && stage.dims.every(({ axes }) => stage.indexAlong(own, axes) === stage.indexAlong(position, axes));
  const texts = holderTexts(stage, position, isChosen ? rank : null);
  const hue = Math.round(stage.ranks[position] * 137.508 + 210) % 360;
  const { x, y, width, height } = box;
  const fitting = room => texts.find(text => text.length * LETTER <= room);
  const upright = fitting(width) || height <= width;
  const label = element(
    "text",
    { fill: "#111", "text-anchor": "middle", y: 3.4, "font-weight": isChosen ? 700 : 400,
      transform: `translate(${x + width / 2} ${y + height / 2})${upright ? "" : " rotate(-90)"}` },
    fitting(upright ? width : height) ?? texts.at(-1),
  );
  const fill = element("rect", { ...box, fill: `hsl(${hue} 65% 78%)`, stroke: "var(--paper)" });
  const title = element("title", {}, `${regionText(region)}: ${texts[0]}`);
  const outline = isChosen && element("rect", { ...box, fill: "none", stroke: "var(--mark)", "stroke-width": 3 });
  return [element("g", { "data-rank": stage.ranks[position] }, title, fill, label), outline];
}

// `dims` are the rows and the columns, or one dim that runs across. `at` has an index for every
// dim: the slice of those that are not drawn, and for the others the place to keep in view.
function picture(stage, title, dims, at, rank) {
  const caption = element("figcaption", {}, `${title} `, element("b", {}, ...stage.name.flatMap(piece => [piece, element("wbr")])));
  if (!product(data.shape)) return element("figure", {}, caption, element("small", {}, "The tensor has no elements."));
  const whole = [{ block: 0, run: [0, 1], start: 0, size: dims.length === 1 ? 90 : SIDE }];
  const [down, across] = dims.length === 2 ? dims : [undefined, dims[0]];
  const labelWidth = (`${stage.ranks.reduce((a, b) => Math.max(a, b))}`.length + 2) * LETTER + 2;
  const [narrow, broad] = [SIDE / LEAST_CELL, Math.floor(SIDE / labelWidth)];
  const rows = down === undefined ? whole : bands(stage.dims[down], stage.dims[down].count > broad ? narrow : broad, at[down], SIDE);
  const columns = across === undefined ? whole : bands(stage.dims[across], rows.length > broad ? broad : narrow, at[across], SIDE);
  const cells = rows.flatMap(row =>
    columns.map(column => {
      const drawn = new Map([[down, row], [across, column]]);
      const blocks = stage.dims.map((dim, index) => drawn.get(index)?.block ?? dim.owner(dim.segmentAt(at[index])));
      const position = stage.dims.reduce((sum, dim, index) => sum + stage.offsetOf(blocks[index], dim.axes), 0);
      const region = at.map((index, dim) => [drawn.get(dim)?.run ?? [index, index + 1]]);
      return cell(stage, position, { x: column.start, y: row.start, width: column.size, height: row.size }, region, rank);
    }),
  );
  const span = line => [line[0].run[0], line.at(-1).run[1]];
  const shown = at.map((index, dim) => [dim === down ? span(rows) : dim === across ? span(columns) : [index, index + 1]]);
  const isAll = shown.every(([[start, stop]], dim) => stop - start === data.shape[dim]);
  const own = stage.position(rank);
  const notes = [
    dims.map(dim => `dim ${dim} runs ${dim === down ? "down" : "across"}`).join(", "),
    isAll ? "" : `this shows ${regionText(shown)}`,
    own < 0 ? `rank ${rank} is not in this mesh` : `rank ${rank} holds ${regionText(stage.region(own))}`,
  ].filter(Boolean).join("; ");
  const left = down === undefined ? 12 : `${span(rows)[1]}`.length * LETTER + 10;
  const right = across === undefined ? 4 : (`${span(columns)[1]}`.length * LETTER) / 2 + 3;
  const drawing = element(
    "svg",
    { role: "img", "aria-label": `${title} ${stage.name.join("")}, in ${rows.length} by ${columns.length} blocks: ${notes}`,
      viewBox: `${-left} -18 ${SIDE + left + right} ${rows.at(-1).start + rows.at(-1).size + 24}`,
      "font-family": "monospace", "font-size": 10 },
    ...cells.map(([body]) => body),
    ...cells.map(([, outline]) => outline).filter(Boolean),
    ...(down === undefined ? [] : ticks(rows, false)),
    ...(across === undefined ? [] : ticks(columns, true)),
  );
  return element("figure", {}, caption, drawing, element("small", {}, notes));
}
