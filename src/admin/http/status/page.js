// Draws status.json once a second. Names and statements reach the page only as text nodes.

import { assignColours, colourOf, drawPlots } from "./plots.js";
import { counted, label, millis, number, percent } from "./text.js";

const byId = (id) => document.getElementById(id);

// `tag` may have classes after it, as in "td.text.minor".
function html(tag, ...children) {
  const [name, ...classes] = tag.split(".");
  const element = document.createElement(name);
  if (classes.length) element.className = classes.join(" ");
  element.append(...children.filter((child) => child !== null));
  return element;
}

// Changes only what differs, so that focus, scrolling and a click under way are not disturbed.
function patch(parent, children) {
  const present = [...parent.childNodes];
  children.forEach((child, index) => {
    const old = present[index];
    if (!old) return parent.append(child);
    if (old.nodeName !== child.nodeName) return old.replaceWith(child);
    if (old.isEqualNode(child)) return;
    if (child.nodeType === Node.TEXT_NODE) return void (old.data = child.data);
    for (const name of new Set([...old.getAttributeNames(), ...child.getAttributeNames()])) {
      if (name === "style") old.style.cssText = child.style.cssText;
      else if (child.hasAttribute(name)) old.setAttribute(name, child.getAttribute(name));
      else old.removeAttribute(name);
    }
    patch(old, [...child.childNodes]);
  });
  present.slice(children.length).forEach((old) => old.remove());
}

// When each part of the page was last drawn.
const drawnAt = new Map();
const clock = (date) => date.toLocaleTimeString("en-GB");

// A part in which text is selected stands still. Its note waits for the button's release, as it moves the text.
let pressed = false;
function show(id, ...children) {
  const [part, selection] = [byId(id), getSelection()];
  if (drawnAt.has(id) && !selection.isCollapsed && selection.containsNode(part, true)) {
    if (!pressed) part.dataset.held = `As of ${clock(drawnAt.get(id))}, while text is selected`;
    return;
  }
  delete part.dataset.held;
  drawnAt.set(id, new Date());
  patch(part, children.filter((child) => child !== null));
}

// Each column is a heading, the classes of its cells, and a function from a row to a cell's content.
function table(columns, rows, rowTag = () => "tr") {
  const head = html("tr", ...columns.map(([heading, classes]) => html(`th${classes.replace(".sql", "")}`, heading)));
  const line = (row) => html(rowTag(row), ...columns.map(([, classes, cell]) => html(`td${classes}`, ...[cell(row)].flat())));
  return html("div.scroll", html("table", html("thead", head), html("tbody", ...rows.map(line))));
}

function link(href, text) {
  const element = html("a", text);
  element.setAttribute("href", href);
  return element;
}

function swatch(tag, tenant, width) {
  const element = html(tag);
  element.style.background = colourOf(tenant);
  element.style.width = `${width}px`;
  return element;
}

function databaseCard(database) {
  const load = `${database.active} of ${counted(database.max, "server")} busy · ${number(database.waiting)} waiting`;
  return html(
    `article.card.${database.condition}`,
    html("div.heading", html("h2", database.headline), html("span.faint", load, database.disabled ? " · disabled" : "")),
    ...database.details.map((line) => html("p", line)),
    database.past && html("p.faint", database.past),
  );
}

const tenantLink = (tenant) => (tenant.name === null ? label(tenant) : link(`#${encodeURIComponent(tenant.name)}`, tenant.name));

const TENANT_COLUMNS = [
  ["Tenant", ".text.name", (it) => [swatch("i", it, 10), tenantLink(it)]],
  ["Tier", ".text.minor", (it) => it.tier ?? "–"],
  ["Server time", ".text", (it) => [swatch("i.bar", it, Math.max(1, it.share * 120)), percent(it.share)]],
  ["Servers", "", (it) => number(it.active)],
  ["Waiting", "", (it) => number(it.waiting)],
  ["Longest wait", "", (it) => (it.waiting ? millis(it.longest_wait) : "–")],
  ["Waits for", ".text.second", (it) => it.wait_reason ?? "–"],
  ["Transactions/s", ".minor", (it) => number(it.rate)],
  ["p50", ".minor", (it) => millis(it.p50)],
  ["p99", ".second", (it) => millis(it.p99)],
  ["Refused", ".second", (it) => number(it.refusals)],
  ["Errors", ".minor", (it) => number(it.errors)],
];

function tenantCount(status, searched) {
  const { tenants, tenants_left_out: more, all_tenants: all } = status;
  if (searched) return `${number(tenants.length + more)} of ${counted(all, "tenant")} found${more ? `, ${number(more)} not shown` : ""}.`;
  const hidden = more ? `${status.more_were_active ? "Over " : ""}${number(more)} more were active. ` : "";
  return `${tenants.length ? "" : "No traffic in the last minute. "}${hidden}${counted(all, "tenant")} in all.`;
}

const CLIENT_COLUMNS = [
  ["User", ".text.second", (it) => it.user],
  ["Application", ".text.minor", (it) => it.application],
  ["Client", ".second", (it) => String(it.client)],
  ["Server pid", "", (it) => String(it.pid)],
];
const RUNNING_COLUMNS = [["Latest statement", ".text.name.sql", (it) => it.text], ["Open for", "", (it) => millis(it.age)], ...CLIENT_COLUMNS];
const PIN_COLUMNS = [["Pinned by", ".text.name.sql", (it) => it.text], ["Last used", "", (it) => `${millis(it.age)} ago`], ...CLIENT_COLUMNS];
const STATEMENT_COLUMNS = [
  ["Statement", ".text.name.sql", (it) => it.text],
  ["Database", ".text.minor", (it) => it.database],
  ["Lately", "", (it) => percent(it.share)],
  ["Server time", "", (it) => millis(it.total)],
  ["Calls", ".second", (it) => number(it.calls)],
  ["Mean", ".second", (it) => millis(it.total / it.calls)],
  ["Longest", ".minor", (it) => millis(it.longest)],
];

function list(title, columns, { rows, left_out: more }) {
  return html(
    "div",
    html("h3", title),
    rows.length ? table(columns, rows) : html("p.faint", "None."),
    more ? html("p.faint", `${number(more)} more not shown.`) : null,
  );
}

function tenantDetail(tenant, name) {
  if (!name) return [];
  const heading = html("div.heading", html("h2", name), link("#", "Close"));
  if (!tenant) return [heading, html("p", "There is no such tenant.")];
  const wait = tenant.waits_for ? ` · has waited ${millis(tenant.longest_wait)} for ${tenant.waits_for}` : "";
  const limits = html("div", ...tenant.limits.map(([key, value, use]) => html("p", html("span.faint", key), " ", html("b", value), use && `, ${use}`)));
  limits.id = "limits";
  return [
    heading,
    html("p", `Tier ${tenant.tier} · ${tenant.status}${wait}`),
    html("div", html("h3", "Limits"), limits),
    list("Heaviest statements", STATEMENT_COLUMNS, tenant.statements),
    list("Running now", RUNNING_COLUMNS, tenant.running),
    list("Pins", PIN_COLUMNS, tenant.pins),
  ];
}

function draw(status, asked) {
  assignColours(status.plots);
  show("about", html("span", `${status.version} · up ${status.uptime} · ${counted(status.clients, "client")}`));
  const morePools = status.databases_left_out ? html("p.faint", `${counted(status.databases_left_out, "more pool")} not shown.`) : null;
  show("databases", ...status.databases.map(databaseCard), morePools);
  const rows = table(TENANT_COLUMNS, status.tenants, (tenant) => (tenant.noisy ? "tr.noisy" : "tr"));
  show("tenants", rows, html("p.faint", tenantCount(status, asked.search)));
  show("detail", ...tenantDetail(status.tenant, asked.tenant));
  drawPlots(status);
}

function complain(headline, cause) {
  const stale = drawnAt.has("about") ? ` The figures below are from ${clock(answeredAt)}.` : "";
  patch(byId("trouble"), [html("h2", headline), html("p", cause + stale)]);
}

function openedTenant() {
  return new URLSearchParams(`name=${location.hash.slice(1)}`).get("name");
}

let answeredAt;
let timer;
let latest = 0;
async function refresh() {
  clearTimeout(timer);
  const turn = ++latest;
  const asked = { search: byId("search").value.trim(), tenant: openedTenant() };
  // fetch refuses a URL that inherits a password from the address bar.
  const url = new URL(`status.json?${new URLSearchParams(asked)}`, location.origin + location.pathname);
  // With this header a refused login gets no challenge, which the browser would hold the request for.
  const options = { headers: { "X-Requested-With": "fetch" }, signal: AbortSignal.timeout(10000) };
  const response = await fetch(url, options).catch(() => null);
  const status = response?.ok && (await response.json().catch(() => null));
  if (turn !== latest) return;
  // Trying on would count as guessing passwords.
  if (response?.status === 401) return complain("The pooler refused this login", "Reload the page to log in as an admin or monitor user.");
  timer = setTimeout(refresh, 1000);
  if (!response) return complain("The pooler does not answer", "Still trying.");
  if (!status) return complain("The pooler gave no figures", `It answered with HTTP status ${response.status}.`);
  answeredAt = new Date();
  patch(byId("trouble"), []);
  draw(status, asked);
}

addEventListener("pointerdown", () => (pressed = true));
for (const end of ["pointerup", "pointercancel"]) addEventListener(end, () => (pressed = false));
addEventListener("hashchange", async () => {
  getSelection().removeAllRanges();
  await refresh();
  byId("detail").scrollIntoView();
});
byId("search").addEventListener("input", refresh);
refresh();
