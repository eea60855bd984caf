// Reads the part of msgpack that the agent writes. The page has no build step to bundle a library.
// Integers beyond 2^53, which every timestamp is, become BigInt.

const utf8 = new TextDecoder("utf-8", { ignoreBOM: true });

/** @param {ArrayBuffer} buffer */
export function decode(buffer) {
  const view = new DataView(buffer);
  let at = 0;

  const skip = (size) => (at += size) - size;
  const narrow = (big) => (Number.isSafeInteger(Number(big)) ? Number(big) : big);
  const bytes = (size) => buffer.slice(skip(size), at);
  const text = (size) => utf8.decode(new Uint8Array(buffer, skip(size), size));
  const list = (size) => Array.from({ length: size }, next);
  // Unlike assignment, fromEntries takes a key such as "__proto__" as plain data.
  const map = (size) => Object.fromEntries(Array.from({ length: size }, () => [next(), next()]));
  const u8 = () => view.getUint8(skip(1));
  const u16 = () => view.getUint16(skip(2));
  const u32 = () => view.getUint32(skip(4));

  function next() {
    const tag = u8();
    if (tag < 0x80) return tag;
    if (tag < 0x90) return map(tag - 0x80);
    if (tag < 0xa0) return list(tag - 0x90);
    if (tag < 0xc0) return text(tag - 0xa0);
    if (tag >= 0xe0) return tag - 0x100;
    switch (tag) {
      case 0xc0:
        return null;
      case 0xc2:
        return false;
      case 0xc3:
        return true;
      case 0xc4:
        return bytes(u8());
      case 0xc5:
        return bytes(u16());
      case 0xc6:
        return bytes(u32());
      case 0xcb:
        return view.getFloat64(skip(8));
      case 0xcc:
        return u8();
      case 0xcd:
        return u16();
      case 0xce:
        return u32();
      case 0xcf:
        return narrow(view.getBigUint64(skip(8)));
      case 0xd0:
        return view.getInt8(skip(1));
      case 0xd1:
        return view.getInt16(skip(2));
      case 0xd2:
        return view.getInt32(skip(4));
      case 0xd3:
        return narrow(view.getBigInt64(skip(8)));
      case 0xd9:
        return text(u8());
      case 0xda:
        return text(u16());
      case 0xdb:
        return text(u32());
      case 0xdc:
        return list(u16());
      case 0xdd:
        return list(u32());
      case 0xde:
        return map(u16());
      case 0xdf:
        return map(u32());
      default:
        throw new Error(`unexpected msgpack tag ${tag}`);
    }
  }
  return next();
}
