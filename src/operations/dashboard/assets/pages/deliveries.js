// Deliveries in a list, and dead letters in groups.

import { get } from "../api.js";
import { bulkDeliveryActions, deadLetterActions, deliveryActions } from "../delivery-repairs.js";
import { DELIVERY_FIELDS, filterForm } from "../filters.js";
import { counted, given } from "../format.js";
import { card, chip, eventLink, failure, keyLink, link, paged, table, when } from "../parts.js";
import { stats } from "../stats.js";

/** @import { DeadLetters, Delivery, Fields } from "../types.js" */

/** @param {Delivery[]} deliveries */
export const deliveryTable = (deliveries) => table(deliveries, [
  ["Event", (it) => eventLink(it.eventId)],
  ["Subscriber", (it) => it.subscriber],
  ["Type", (it) => it.type],
  ["Key", (it) => keyLink(it.key)],
  ["State", (it) => chip(it.state)],
  ["Published", (it) => when(it.publishedAt)],
  ["Attempts", (it) => it.attempts, "number"],
  ["Latest failure", (it) => failure(it.failures.at(-1))],
  ["", deliveryActions],
], "No delivery matches.");

/** @param {Fields} fields */
export function deliveriesForm(fields) {
  const choices = stats.subscribers.map((it) => it.id);
  return filterForm("deliveries", DELIVERY_FIELDS.map((it) => (it.name === "subscriber" ? { ...it, choices } : it)), fields);
}

/** @param {Fields} fields */
export async function deliveriesPage(fields) {
  const page = await get("deliveries", fields);
  const list = card("Deliveries", page.items.length > 0 && bulkDeliveryActions(), deliveryTable(page.items));
  return [deliveriesForm(fields), paged("deliveries", fields, page, list)];
}

export async function deadLettersPage() {
  const { groups } = await get("dead");
  /** @param {DeadLetters} group */
  const select = (group) => given({ subscriber: group.subscriber, type: group.type, code: group.failure?.code, state: "dead,held" });
  return card("Dead letters, by error", null, table(groups.map((it) => ({ ...it, id: JSON.stringify(select(it)) })), [
    ["Count", (it) => link("deliveries", select(it), counted(it.count, it.partial)), "number"],
    ["Subscriber", (it) => it.subscriber],
    ["Type", (it) => it.type],
    ["Latest key", (it) => keyLink(it.key)],
    ["Latest failure", (it) => link("event", { id: it.eventId }, failure(it.failure))],
    ["Failed", (it) => it.failure && when(it.failure.at)],
    ["", (it) => deadLetterActions(select(it))],
  ], "There are no dead letters."));
}
