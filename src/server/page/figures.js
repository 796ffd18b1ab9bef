// Words numbers for people.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const count = (value) => compact.format(value);
export const rate = (value) => count(Number(value.toFixed(1)));
export const percent = (share) => `${Math.round(100 * share)}%`;

export function duration(seconds) {
  if (!Number.isFinite(seconds)) return "–";
  return seconds < 0.9995 ? `${rate(1000 * seconds)} ms` : `${rate(seconds)} s`;
}
