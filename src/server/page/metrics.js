// Reads the Prometheus text of /metrics.

const SERIES = /^sglang:(\w+)\{.*?(?:,(le|cache_source)="([^"]*)")?\} (\S+)$/gm;

export class Metrics {
  #values = new Map();  // by name, then by bucket or cache source; other labels are summed over

  constructor(text) {
    for (const [, name, , label = "", value] of text.matchAll(SERIES)) {
      const family = this.#values.get(name) ?? new Map();
      this.#values.set(name, family.set(label, (family.get(label) ?? 0) + Number(value)));
    }
  }

  value(name, label = "") {
    return this.#values.get(name)?.get(label) ?? 0;
  }

  // Of what a histogram has gained since `earlier`, interpolated in its bucket. NaN if nothing.
  quantile(name, share, earlier) {
    const buckets = `${name}_bucket`;
    const gained = (label) => this.value(buckets, label) - earlier.value(buckets, label);
    const rank = share * gained("+Inf");
    if (rank <= 0) return NaN;
    let [lower, below] = [0, 0];
    for (const label of this.#values.get(buckets).keys()) {
      if (label === "+Inf") break;
      const [upper, within] = [Number(label), gained(label)];
      if (within >= rank) return lower + ((upper - lower) * (rank - below)) / (within - below);
      [lower, below] = [upper, within];
    }
    return lower;
  }
}
