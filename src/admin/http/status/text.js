// How the status page writes names and figures.

export const label = (tenant) => tenant.name ?? "(no tenant)";
export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: value < 10 ? 2 : 0 });
export const percent = (share) => `${Math.round(share * 100)}%`;
export const millis = (ms) => (ms === null ? "–" : ms < 1000 ? `${number(ms)} ms` : `${number(ms / 1000)} s`);
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
