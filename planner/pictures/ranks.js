// What one rank holds and whom it trades with, from the `data` of plan_data.py.
// The tests compare every answer with `Layout.owned` and `Plan.transfers`.

const product = numbers => numbers.reduce((a, b) => a * b, 1);
const range = count => Array.from({ length: count }, (_, index) => index);

function unpacked(runs) {
  const values = [];
  let value = 0;
  for (let at = 0; at < runs.length; at += 2)
    for (let left = runs[at + 1]; left > 0; left--) values.push((value += runs[at]));
  return values;
}

function addTo(map, key, item) {
  if (map.has(key)) map.get(key).push(item);
  else map.set(key, [item]);
}

// A dim as segments: block `owner(i)` holds `bounds[i]` to `bounds[i + 1]`.
class Dim {
  constructor({ axes, bounds, owners }) {
    Object.assign(this, { axes, bounds: unpacked(bounds), owners: unpacked(owners) });
    this.count = this.bounds.length - 1;
  }
  owner(segment) {
    return this.owners[segment % this.owners.length];
  }
  segmentAt(index) {
    let [low, high] = [0, this.count - 1];
    while (low < high) {
      const middle = (low + high + 1) >> 1;
      if (this.bounds[middle] <= index) low = middle;
      else high = middle - 1;
    }
    return low;
  }
  runs(block) {
    if (!this.byBlock) {
      this.byBlock = new Map();
      for (let at = 0; at < this.count; at++)
        addTo(this.byBlock, this.owner(at), [this.bounds[at], this.bounds[at + 1]]);
    }
    return this.byBlock.get(block) ?? [];
  }
  // How many of the indices in `runs` each block holds.
  sharedWith(runs) {
    const shared = new Map();
    for (const [start, stop] of runs)
      for (let at = this.segmentAt(start); at < this.count && this.bounds[at] < stop; at++) {
        const length = Math.min(stop, this.bounds[at + 1]) - Math.max(start, this.bounds[at]);
        shared.set(this.owner(at), (shared.get(this.owner(at)) ?? 0) + length);
      }
    return shared;
  }
}

// A layout. A position is a rank's row-major index in the mesh, or -1 for a rank outside it.
class Stage {
  constructor({ name, mesh, ranks, dims, partials }) {
    Object.assign(this, { name, mesh, partials, ranks: unpacked(ranks) });
    this.dims = dims.map(dim => new Dim(dim));
    this.strides = mesh.map((_, axis) => product(mesh.slice(axis + 1)));
  }
  position(rank) {
    return this.ranks.indexOf(rank);
  }
  indexAlong(position, axes) {
    const coord = axis => Math.floor(position / this.strides[axis]) % this.mesh[axis];
    return axes.reduce((index, axis) => index * this.mesh[axis] + coord(axis), 0);
  }
  // The inverse: how far from position 0 the rank with this index along the axes is.
  offsetOf(index, axes) {
    let offset = 0;
    for (const axis of [...axes].reverse()) {
      offset += (index % this.mesh[axis]) * this.strides[axis];
      index = Math.floor(index / this.mesh[axis]);
    }
    return offset;
  }
  region(position) {
    return this.dims.map(dim => dim.runs(this.indexAlong(position, dim.axes)));
  }
  localShape(position) {
    return this.region(position).map(runs => runs.reduce((sum, [a, b]) => sum + b - a, 0));
  }
  // Return a function of a position: the elements of `region` that the rank there holds.
  overlapWith(region) {
    const tables = this.dims.map((dim, at) => dim.sharedWith(region[at]));
    return position =>
      this.dims.reduce(
        (count, dim, at) => count && count * (tables[at].get(this.indexAlong(position, dim.axes)) ?? 0),
        1,
      );
  }
}

const stages = data.stages.map(stage => new Stage(stage));

// A span (lo, hi) is a digit of the position, as in placements/spans.py.
const digit = (position, size, [lo, hi]) => Math.floor(position / (size / hi)) % (hi / lo);
const shareStart = (total, parts, index) =>
  index * Math.floor(total / parts) + Math.min(index, total % parts);

function groupOf(position, size, spans) {
  let members = [position];
  for (const span of spans) {
    const moves = range(span[1] / span[0]).map(at => (at - digit(position, size, span)) * (size / span[1]));
    members = members.flatMap(member => moves.map(move => member + move));
  }
  return members;
}

// Each rule calls `note(sender, receiver, elements)` for at least the messages of `rank`.
const rules = {
  local() {},

  listed(step, before, after, rank, note) {
    const [senders, receivers, sizes] = step.messages.map(unpacked);
    senders.forEach((sender, at) => note(sender, receivers[at], sizes[at]));
  },

  // Each member of a group sends each other what that one wants of its shard.
  overlaps(step, before, after, rank, note) {
    const me = before.position(rank);
    if (me < 0) return;
    const [wants, has] = [after.overlapWith(before.region(me)), before.overlapWith(after.region(me))];
    for (const member of groupOf(me, before.ranks.length, step.over)) {
      note(rank, before.ranks[member], wants(member));
      note(before.ranks[member], rank, has(member));
    }
  },

  // In an all_reduce two members swap their addends of each other's share, and then the results.
  shares(step, before, after, rank, note) {
    const me = before.position(rank);
    if (me < 0) return;
    const members = groupOf(me, before.ranks.length, step.over);
    const size = product(before.localShape(me));
    const share = at => shareStart(size, members.length, at + 1) - shareStart(size, members.length, at);
    const own = share(members.indexOf(me));
    members.forEach((member, at) => {
      note(rank, before.ranks[member], own + share(at));
      note(before.ranks[member], rank, own + share(at));
    });
  },

  // All that is wanted of one array is laid end to end, and its nearest holders send equal shares.
  // This follows `Direct` in planner/steps/direct.py.
  exchange(step, before, after, rank, note) {
    const size = before.ranks.length;
    const family = position =>
      step.kept.reduce((index, span) => index * (span[1] / span[0]) + digit(position, size, span), 0);
    const byRank = stage => range(stage.ranks.length).sort((a, b) => stage.ranks[a] - stage.ranks[b]);
    const distinct = [...before.dims.flatMap(dim => dim.axes), ...before.partials.map(([axis]) => axis)];
    const arrays = new Map();
    for (const position of byRank(before)) addTo(arrays, before.indexAlong(position, distinct), position);
    const [here, there, wanting] = [before.position(rank), after.position(rank), byRank(after)];
    const has = there < 0 ? () => 0 : before.overlapWith(after.region(there));
    for (const positions of arrays.values()) {
      const [first] = positions;
      const holders = positions.map(position => before.ranks[position]);
      const isMine = positions.includes(here);
      if (!isMine && !(has(first) && family(first) === family(there))) continue;
      if (!isMine && holders.length === 1) {
        note(holders[0], rank, has(first));
        continue;
      }
      const [wants, holding] = [after.overlapWith(before.region(first)), new Set(holders)];
      let waiting = wanting
        .filter(at => wants(at) && family(at) === family(first) && !holding.has(after.ranks[at]))
        .map(at => [after.ranks[at], wants(at)]);
      for (const tier of [...step.tiers, 2 ** 31]) {
        const [near, lines] = [new Map(), new Map()];
        for (const holder of holders) addTo(near, Math.floor(holder / tier), holder);
        for (const piece of waiting) addTo(lines, Math.floor(piece[0] / tier), piece);
        for (const [unit, line] of lines) if (near.has(unit)) deal(near.get(unit), line, note);
        waiting = waiting.filter(([receiver]) => !near.has(Math.floor(receiver / tier)));
      }
    }
  },
};

function deal(holders, line, note) {
  const total = line.reduce((sum, [, size]) => sum + size, 0);
  let [done, at] = [0, 0];
  for (const [receiver, size] of line)
    for (const end = done + size; done < end; ) {
      while (shareStart(total, holders.length, at + 1) <= done) at++;
      const stop = Math.min(end, shareStart(total, holders.length, at + 1));
      note(holders[at], receiver, stop - done);
      done = stop;
    }
}

// Return the bytes that a rank sends to each peer in a step, and those that it receives from each.
function peersOf(step, rank) {
  const [sent, received] = [new Map(), new Map()];
  const add = (map, peer, count) => map.set(peer, (map.get(peer) ?? 0) + count * data.itemsize);
  rules[data.steps[step].rule](data.steps[step], stages[step], stages[step + 1], rank, (from, to, count) => {
    if (count && from !== to && from === rank) add(sent, to, count);
    if (count && from !== to && to === rank) add(received, from, count);
  });
  return [sent, received].map(map => [...map].sort(([a], [b]) => a - b));
}
