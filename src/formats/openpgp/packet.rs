//! Reads and writes OpenPGP packets, and reads the basic field types inside them (RFC 9580,
//! sections 3 and 4).

// Packet tags, which identify a packet's type (section 5).
pub const SIGNATURE: u8 = 2;
pub const PUBLIC_KEY: u8 = 6;
pub const MARKER: u8 = 10;
pub const TRUST: u8 = 12;
pub const USER_ID: u8 = 13;
pub const PUBLIC_SUBKEY: u8 = 14;
pub const USER_ATTRIBUTE: u8 = 17;
pub const PADDING: u8 = 21;
/// The first tag of the non-critical packets, which a parser must skip.
pub const FIRST_OPTIONAL: u8 = 40;

/// A cursor over the bytes that remain to be read. Each method returns `None` if they run out.
pub struct PacketReader<'a>(pub &'a [u8]);

impl<'a> PacketReader<'a> {
    pub fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        self.0.split_off(..count)
    }

    pub fn byte(&mut self) -> Option<u8> {
        self.0.split_off_first().copied()
    }

    /// Reads a big-endian number of `width` bytes, which must be at most four.
    pub fn number(&mut self, width: usize) -> Option<u32> {
        Some(
            self.take(width)?
                .iter()
                .fold(0, |number, byte| (number << 8) | u32::from(*byte)),
        )
    }

    /// Reads a length of `width` bytes, and then that many bytes.
    pub fn length_prefixed(&mut self, width: usize) -> Option<&'a [u8]> {
        let count = self.number(width)?;
        self.take(count as usize)
    }

    /// Reads a length of one, two or five bytes, as packets and subpackets encode it, and then that
    /// many bytes.
    pub fn variable_length_prefixed(&mut self) -> Option<&'a [u8]> {
        // A first byte below 192 is the length itself, and 255 announces four length bytes. Any
        // other starts a two-byte length, which counts from 192.
        let count = match self.number(1)? {
            first @ 0..192 => first,
            255 => self.number(4)?,
            first => ((first - 192) << 8) + self.number(1)? + 192,
        };
        self.take(count as usize)
    }

    /// Reads a multiprecision integer, and returns its bytes without leading zeros.
    pub fn integer(&mut self) -> Option<&'a [u8]> {
        let bits = self.number(2)?;
        let mut magnitude = self.take(bits.div_ceil(8) as usize)?;
        while let [0, rest @ ..] = magnitude {
            magnitude = rest;
        }
        Some(magnitude)
    }
}

/// One OpenPGP packet, with its body unparsed.
#[derive(Clone)]
pub struct Packet {
    pub tag: u8,
    pub body: Vec<u8>,
    /// Whether the header had the legacy format. A key is written in the format that it was read
    /// in.
    pub has_legacy_header: bool,
}

impl Packet {
    /// Reads one packet. Partial and indeterminate lengths are rejected, because only message data
    /// may use them.
    pub fn read(reader: &mut PacketReader) -> Option<Self> {
        let first = reader.byte()?;
        // The top two bits select the header format: 0b10 is legacy, and 0b11 is current. In the
        // current format, a length byte from 224 to 254 starts a partial length.
        let (tag, body) = match first >> 6 {
            0b10 => (
                // Four bits are the tag. The lowest two select a length of 1, 2 or 4 bytes.
                (first >> 2) & 0x0f,
                reader.length_prefixed(*[1, 2, 4].get(usize::from(first & 3))?)?,
            ),
            0b11 if !matches!(reader.0, [224..=254, ..]) => {
                (first & 0x3f, reader.variable_length_prefixed()?)
            }
            _ => return None,
        };
        Some(Self {
            tag,
            body: body.to_vec(),
            has_legacy_header: first >> 6 == 0b10,
        })
    }

    /// Appends the packet to `output`, with its length in the shortest encoding.
    pub fn write(&self, output: &mut Vec<u8>) {
        let length = self.body.len() as u32;
        let [byte3, byte2, byte1, byte0] = length.to_be_bytes();
        if self.has_legacy_header {
            // The top bits are 0b10. The lowest two say that the length has 1, 2 or 4 bytes.
            let first = 0x80 | (self.tag << 2);
            match length {
                0..0x100 => output.extend([first, byte0]),
                0x100..0x1_0000 => output.extend([first | 1, byte1, byte0]),
                _ => output.extend([first | 2, byte3, byte2, byte1, byte0]),
            }
        } else {
            // The top bits are 0b11. The length has 1, 2 or 5 bytes.
            output.push(0xc0 | self.tag);
            match length {
                0..192 => output.push(byte0),
                192..8384 => output.extend((length as u16 - 192 + (192 << 8)).to_be_bytes()),
                _ => output.extend([255, byte3, byte2, byte1, byte0]),
            }
        }
        output.extend(&self.body);
    }
}
