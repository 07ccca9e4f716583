// What the routes answer, as far as the page reads it. `operations/views.rs` writes these.

/** @typedef {Record<string, string>} Fields The fields of a link, a form or a filter. */

/**
 * @template T
 * @typedef {{ items: T[], next: string | null }} Page
 */

/** @typedef {{ code: string, message: string, at: string }} Failure */

/**
 * @typedef {{
 *   kind: string, since: string, until: string | null, reason: string, remedy: string, detail: string | null,
 *   fault: boolean, pause?: { tenant: string | null }
 * }} Obstacle
 */

/** @typedef {{ changed: number, busy: number, skipped: number }} Changed */

/**
 * @typedef {object} Stats
 * @property {Subscriber[]} subscribers
 * @property {Intake | null} intake
 * @property {Obstacle[]} timerWaits
 * @property {MailQueue | null} mail
 * @property {MailQueue[]} otherMail
 * @property {number} countLimit
 * @property {boolean} readOnly
 */

/**
 * @typedef {object} Subscriber
 * @property {string} id
 * @property {number} pending
 * @property {number} running
 * @property {number} held
 * @property {number} dead
 * @property {number} completed
 * @property {number | null} oldestDueSeconds
 * @property {Obstacle[]} waits
 * @property {boolean} paused
 * @property {string[]} pausedTypes
 * @property {boolean} awaitsReplay
 * @property {boolean} removed
 * @property {number} retrying
 * @property {number} workers
 * @property {string[]} programs
 * @property {string | null} servedAt
 * @property {number} completedPerSecond
 * @property {string[]} unknownTypes
 * @property {string | null} rateLimit
 * @property {string | null} tenantRateLimit
 * @property {Tenant[]} tenants
 */

/**
 * @typedef {{
 *   waiting: number, held: number, oldestSeconds: number | null, setAside: number,
 *   examples: { id: string, reason: string }[], obstacles: Obstacle[],
 * }} Intake
 */

/**
 * @typedef {object} Tenant
 * @property {string} tenant
 * @property {number} pending
 * @property {boolean} partial
 * @property {boolean} paused
 * @property {string | null} pausedUntil
 * @property {string | null} rateLimit
 */

/**
 * @typedef {object} MailQueue
 * @property {string} queue
 * @property {number} due
 * @property {number} delayed
 * @property {number} running
 * @property {number} accepted
 * @property {number} failed
 * @property {number} deliveryUnknown
 * @property {number} workers
 * @property {boolean} transportDown
 * @property {{ transport: number, since: string, failure: Failure }[]} outages
 * @property {number | null} oldestDueSeconds
 * @property {Obstacle[]} waits
 * @property {{ tenant: string | null, since: string | null }[]} pauses
 */

/**
 * @typedef {object} Delivery
 * @property {string} subscriber
 * @property {string} eventId
 * @property {string} type
 * @property {string | null} key
 * @property {string | null} tenant
 * @property {string} state
 * @property {string} revision
 * @property {number} attempts
 * @property {boolean} replayed
 * @property {string} publishedAt
 * @property {string} dueAt
 * @property {string | null} finishedAt
 * @property {Failure[]} failures
 */

/**
 * @typedef {object} DeadLetters
 * @property {string} subscriber
 * @property {string} type
 * @property {number} count
 * @property {boolean} partial
 * @property {string} eventId
 * @property {string | null} key
 * @property {Failure | null} failure
 */

/**
 * @typedef {object} ListedEvent
 * @property {string} id
 * @property {string} type
 * @property {string | null} key
 * @property {string | null} tenant
 * @property {number | null} sequence
 * @property {string} publishedAt
 * @property {string | null} delayedUntil
 * @property {boolean} cancelled
 * @property {boolean} erased
 * @property {string} correlationId
 * @property {string | null} causationId
 * @property {string[]} subjects
 * @property {boolean} sealed
 * @property {string | null} traceparent
 * @property {Delivery[]} deliveries
 */

/**
 * @typedef {ListedEvent & {
 *   headers: Fields, payload: unknown, payloadJson: string, caused: Page<ListedEvent>, mail: ExplainedJob[], purgedMail: PurgedJob[],
 *   notes?: string[]
 * }} FullEvent
 */

/**
 * @typedef {object} Job
 * @property {string} id
 * @property {string} queue
 * @property {string} state
 * @property {string} revision
 * @property {Failure | null} failure
 * @property {number} attempts
 * @property {string | null} tenant
 * @property {string | null} eventId
 * @property {string | null} subscriber
 * @property {boolean} sealed
 * @property {boolean} hasData
 * @property {string | null} [key]
 * @property {string | null} expiresAt
 * @property {string | null} subject
 * @property {string | null} template
 * @property {{ address: string | null, state: string }[]} recipients
 * @property {string} enqueuedAt
 * @property {string} dueAt
 * @property {string | null} finishedAt
 * @property {string | null} provider
 * @property {string | null} providerId
 */

/** @typedef {Job & { obstacles: Obstacle[], audit: AuditEntry[] }} ExplainedJob */

/** @typedef {{ stage: string, attempt: number, at: string, byOperator: boolean, failure: Failure | null }} AuditEntry */

/** @typedef {{ id: string, audit: AuditEntry[] }} PurgedJob */

/** @typedef {{ id: string, key: string | null, removed: boolean, head: Delivery | null, obstacles: Obstacle[], deadLetters: Delivery[] }} KeyStanding */

/** @typedef {{ name: string, key: string, type: string, dueAt: string, setBy: string | null }} Timer */

/**
 * @typedef {object} Schedule
 * @property {string} name
 * @property {string | null} cron
 * @property {string | null} zone
 * @property {number | null} everySeconds
 * @property {string} type
 * @property {string} key
 * @property {boolean} paused
 * @property {string | null} lastTick
 * @property {string | null} nextTick
 */

/**
 * @typedef {{
 *   key: string, found: "key" | "correlation" | "event" | "mail" | null, subscribers: KeyStanding[], intake: Intake,
 *   hasBus: boolean, mailQueue: string | null, schedules: (Schedule & { obstacles: Obstacle[] })[],
 *   timers: (Timer & { obstacles: Obstacle[] })[], events: ListedEvent[], mail: ExplainedJob[], purgedMail: PurgedJob[],
 *   notes?: string[]
 * }} Explanation
 */

/**
 * @typedef {{
 *   "stats": Stats,
 *   "deliveries": Page<Delivery>,
 *   "dead": { groups: DeadLetters[] },
 *   "events": Page<ListedEvent>,
 *   "event": FullEvent,
 *   "why": Explanation,
 *   "timers": Page<Timer>,
 *   "schedules": Page<Schedule>,
 *   "mail/jobs": Page<Job>,
 *   "mail/job": ExplainedJob,
 *   "repair": Changed,
 *   "pause": { notes?: string[] },
 *   "resume": { notes?: string[] },
 *   "timer/fire": { outcome: string },
 *   "timer/cancel": { outcome: string },
 *   "schedule": Schedule,
 *   "mail/pause": { notes?: string[] },
 *   "mail/resume": { notes?: string[] },
 *   "mail/resolve": ExplainedJob,
 *   "mail/cancel": ExplainedJob,
 *   "mail/run_now": ExplainedJob,
 *   "mail/repair": { changed: number, skipped: number, until?: string | null },
 * }} Answers
 */

export {};
