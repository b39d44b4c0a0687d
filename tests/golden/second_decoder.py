"""A decoder that follows docs/patch-format.md line by line, and shares no code with pulse."""

import json
from itertools import accumulate

import xxhash
import zstandard

BLOCK = 2 << 20
WORDS = {"BF16": (2, 7, 0xFF), "F16": (2, 10, 0x1F), "F32": (4, 23, 0xFF), "F8_E4M3": (1, 3, 0x0F), "I64": (4, 0, 0)}


def number(data):
    return int.from_bytes(data, "little")


def digest(data):
    blocks = (xxhash.xxh3_128_digest(data[at : at + BLOCK]) for at in range(0, len(data), BLOCK))
    return xxhash.xxh3_128_digest(b"".join(blocks))


class Bits:
    def __init__(self, data):
        self.rest = number(data)

    def field(self, length):
        self.rest, value = divmod(self.rest, 1 << length)
        return value

    def values(self, count, is_exponential, order):
        zeros = []
        for _ in range(count):
            zeros.append((self.rest & -self.rest).bit_length() - 1)
            self.field(zeros[-1] + 1)
        if is_exponential:
            return [self.field(z + order) + (1 << z + order) - (1 << order) for z in zeros]
        return [self.field(order) + (z << order) for z in zeros]

    def number(self, order):
        return self.values(1, True, order)[0]

    def list(self, count):
        return self.values(count, self.field(1), self.field(5)) if count else []

    def subset(self, count):
        is_inverted = self.field(1)
        listed = [end - 1 for end in accumulate(gap + 1 for gap in self.list(self.number(0) if is_inverted else count))]
        return sorted(set(range(count + len(listed))) - set(listed)) if is_inverted else listed


def changes(payload, exponents, with_steps):
    bits = Bits(payload)
    lowest, counts = bits.field(8), [0]
    for _ in range(16):
        counts.append(bits.number(counts[-1].bit_length()))
    for own, count in enumerate(counts[1:]):
        if count:
            members = [place for place, exponent in enumerate(exponents) if min(max(exponent - lowest, 0), 15) == own]
            places, steps = [members[rank] for rank in bits.subset(count)], [0] * count
            if with_steps:
                steps = [1 - 2 * bits.field(1) for _ in range(count)]
                if large := bits.number(0):
                    for which, size in zip(bits.subset(large), bits.list(large), strict=True):
                        steps[which] *= size + 2
            yield from zip(places, steps, strict=True)


def dense(payload, size):
    count, at, planes = payload[0], 1, []
    for _ in range(count):
        stored = payload[at + 4 : (at := at + 4 + number(payload[at : at + 4]))]
        planes.append(stored if len(stored) == size // count else zstandard.decompress(stored))
    if count == 1:
        return planes[0]
    rotated = (number(word) for word in zip(*planes, strict=True))
    return b"".join((word >> 1 | (word & 1) << 8 * count - 1).to_bytes(count, "little") for word in rotated)


def block(mode, payload, base, dtype):
    width, shift, mask = WORDS.get(dtype, (1, 0, 0))
    words, sign = [number(base[at : at + width]) for at in range(0, len(base), width)], 1 << 8 * width - 1

    def ordinal(word):
        return word ^ sign - 1 if mask and word & sign else word

    if mode == 1:
        for place, step in changes(payload, [word >> shift & mask for word in words], True):
            words[place] = ordinal((ordinal(words[place]) + step) % (2 * sign))
    elif mode == 2:
        end = 4 + number(payload[:4])
        places = [place for place, _ in changes(payload[4:end], [0] * len(words), False)]
        values = dense(payload[end:], width * len(places))
        for which, place in enumerate(places):
            words[place] = number(values[which * width :][:width])
    return dense(payload, len(base)) if mode == 3 else b"".join(word.to_bytes(width, "little") for word in words)


def header(tensors, metadata):
    fields, end = [f'"__metadata__":{metadata.decode()}'] if metadata else [], 0
    for _, name, dtype, shape, size, *_ in tensors:
        entry = {name: {"dtype": dtype, "shape": shape, "data_offsets": [end, end := end + size]}}
        fields.append(json.dumps(entry, separators=(",", ":"), ensure_ascii=False)[1:-1])
    text = ("{" + ",".join(fields) + "}").encode()
    return (len(text) + -len(text) % 8).to_bytes(8, "little") + text + b" " * (-len(text) % 8)


def decode(patch, base_segments):
    """Gives the target's files, and the modes that the patch uses."""
    assert patch[:12] == b"\x89PULSE\r\n\1\0\0\0"
    assert patch[-16:] == xxhash.xxh3_128_digest(patch[:-16])
    text, _, rest = zstandard.decompress(patch[-24 - number(patch[-24:-16]) : -24]).partition(b"\n")
    manifest = json.loads(text)

    def take(size):
        nonlocal rest
        taken, rest = rest[:size], rest[size:]
        return taken

    def column(count, width):
        return [number(value) for value in zip(*(take(count) for _ in range(width)), strict=True)]

    rows = [row for own in manifest["files"].values() for row in own]
    literals = iter([take(row[1]) for row in rows if row[0] in ("literal", "header")])
    coded = [row for row in rows if row[0] not in ("literal", "header")]
    tags = zip(column(len(coded), 4), column(len(coded), 4), column(len(coded), 8), strict=True)
    count, at, blocks = sum(-(-row[4] // BLOCK) for row in coded), 12, []
    for mode, size in zip(modes := column(count, 1), column(count, 4), strict=True):
        blocks.append(blocks[-size] if mode == 4 else (mode, patch[at : (at := at + size)]))

    by_tag, files, digests = {int.from_bytes(digest(data)[:4]): data for data in base_segments}, {}, []
    for path, own in manifest["files"].items():
        files[path] = []
        for kind, *fields in own:
            if kind in ("literal", "header"):
                data = next(literals) if kind == "literal" else header(own[1:], next(literals))
            else:
                (tag, source_tag, _), size = next(tags), fields[3]
                source = (b"" if kind == "new" else by_tag[source_tag]).ljust(size, b"\0")[:size]
                data = b"".join(block(*blocks.pop(0), source[s : s + BLOCK], fields[1]) for s in range(0, size, BLOCK))
                assert int.from_bytes(digest(data)[:4]) == tag
            files[path].append(data)
            digests.append(digest(data))
    outline = json.dumps([[path, list(map(len, own))] for path, own in files.items()], separators=(",", ":"))
    assert xxhash.xxh3_128_hexdigest(outline.encode() + b"".join(digests)) == manifest["target"]["files"]
    return {path: b"".join(own) for path, own in files.items()}, set(modes)
