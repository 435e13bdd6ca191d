// Numbers as people read them.

export const amount = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 100 ? 1 : 0 });
export const counted = (count, noun) => `${amount(count)} ${noun}${count === 1 ? "" : "s"}`;
export const percent = (share) => (share > 0 && share < 0.001 ? "<0.1%" : `${amount(share * 100)}%`);

export function duration(seconds) {
  if (seconds < 0.0001) return "<0.1 ms";
  return seconds < 1 ? `${amount(seconds * 1000)} ms` : `${amount(seconds)} s`;
}
