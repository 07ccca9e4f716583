// Generated from the structs in `operations/views`. To generate it again, run:
// UPDATE_SNAPSHOTS=1 cargo test --features dashboard --lib dashboard::tests

/** The fields of a link, a form or a filter. */
export type Fields = Record<string, string>;

export type FullEvent = EventDetails & Partial<EventContents>;

export type AuditEntry = { jobId: string, stage: string, attempt: number, byOperator: boolean, at: UtcTime, failure: Failure | null, };

export type Changed = {
/**
 * The deliveries or mails that were changed.
 */
changed: number,
/**
 * The deliveries that were left alone, because a worker is running them or their key. Try
 * again, or pause the subscriber first.
 */
busy: number,
/**
 * What was selected and cannot be repaired. A requeue skips a delivery if its subscriber has
 * been removed, its publisher has cancelled it, or its event has been erased. A mail is skipped
 * if repairing it alone would be refused, or if it changed meanwhile.
 */
skipped: number, };

export type DeadLetterGroups = { groups: Array<DeadLetters>, };

export type DeadLetters = { subscriber: string, type: string, count: number, partial: boolean, eventId: string, key: string | null, failure: Failure | null, };

export type Delivery = { subscriber: string, eventId: string, type: string, key: string | null, tenant: string | null, sequence: number | null, state: string, attempts: number, crashes: number, replayed: boolean, publishedAt: UtcTime, dueAt: UtcTime, finishedAt: UtcTime | null, failures: Array<Failure>,
/**
 * A hash of the other fields, so it changes whenever what is shown does.
 */
revision: string, };

export type EventContents = { headers: { [key in string]: string }, payload: unknown,
/**
 * The payload as it was published, since most readers of JSON round large integers.
 */
payloadJson: string, };

export type EventDetails = { caused: Page<ListedEvent>,
/**
 * What the answer leaves out.
 */
notes?: Array<string>, id: string, type: string, key: string | null, tenant: string | null, sequence: number | null, publishedAt: UtcTime, delayedUntil: UtcTime | null, cancelled: boolean, correlationId: string, erased: boolean, sealed: boolean, subjects: Array<string>, causationId: string | null, traceparent: string | null, deliveries: Array<Delivery>, mail: Array<ExplainedJob>, purgedMail: Array<PurgedJob>, };

export type ExplainedJob = { obstacles: Array<Obstacle>, audit: Array<AuditEntry>, id: string, queue: string, state: string, revision: string,
/**
 * An accepted mail has no current failure. Its earlier ones are still in `failures`.
 */
failure: Failure | null, attempts: number, priority: string, tenant: string | null, correlationId: string, eventId: string | null, subscriber: string | null, sealed: boolean, hasData: boolean, subject: string | null, template: string | null, recipients: Array<Recipient>, enqueuedAt: UtcTime, dueAt: UtcTime, expiresAt: UtcTime | null, finishedAt: UtcTime | null, provider: string | null, providerId: string | null, failures: Array<Failure>,
/**
 * The key of its event, if any. Only a list has this field.
 */
key?: string | null, };

export type Explanation = {
/**
 * The text that was searched for.
 */
key: string, found: FoundKind | null, hasBus: boolean, mailQueue: string | null, subscribers: Array<KeyStanding>, intake: Intake, timers: Array<WithObstacles<Timer>>, schedules: Array<WithObstacles<Schedule>>, events: Array<ListedEvent>,
/**
 * What the answer leaves out.
 */
notes?: Array<string>, mail: Array<ExplainedJob>, purgedMail: Array<PurgedJob>, };

export type Failure = { code: string, message: string, at: UtcTime, };

export type FoundKind = "key" | "correlation" | "event" | "mail";

export type Intake = { waiting: number, held: number, oldestSeconds: number | null, setAside: number, examples: Array<SetAside>, obstacles: Array<Obstacle>, };

export type Job = { id: string, queue: string, state: string, revision: string,
/**
 * An accepted mail has no current failure. Its earlier ones are still in `failures`.
 */
failure: Failure | null, attempts: number, priority: string, tenant: string | null, correlationId: string, eventId: string | null, subscriber: string | null, sealed: boolean, hasData: boolean, subject: string | null, template: string | null, recipients: Array<Recipient>, enqueuedAt: UtcTime, dueAt: UtcTime, expiresAt: UtcTime | null, finishedAt: UtcTime | null, provider: string | null, providerId: string | null, failures: Array<Failure>,
/**
 * The key of its event, if any. Only a list has this field.
 */
key?: string | null, };

export type KeyStanding = { id: string, key: string | null, removed: boolean, head: Delivery | null, obstacles: Array<Obstacle>, deadLetters: Array<Delivery>, };

export type ListedEvent = { id: string, type: string, key: string | null, tenant: string | null, sequence: number | null, publishedAt: UtcTime, delayedUntil: UtcTime | null, cancelled: boolean, correlationId: string, erased: boolean, sealed: boolean, subjects: Array<string>, causationId: string | null, traceparent: string | null, deliveries: Array<Delivery>, };

export type MailChanged = { changed: number, skipped: number,
/**
 * The `until` that the real repair should select by. Only the dashboard's dry run has this field.
 */
until?: UtcTime | null, };

export type MailPauseTarget = {
/**
 * Only this tenant's mail
 */
tenant: string | null,
/**
 * The command has a flag of its own for this.
 */
queue: string | null, };

export type MailPause = { tenant: string | null, since: UtcTime | null, until: UtcTime | null, };

export type MailQueue = { queue: string, due: number, delayed: number, running: number, accepted: number, failed: number, cancelled: number, deliveryUnknown: number, workers: number, transportDown: boolean, outages: Array<Outage>, oldestDueSeconds: number | null, waits: Array<Wait>, pauses: Array<MailPause>, };

export type Obstacle = { kind: string, id: string, since: UtcTime, until: UtcTime | null, reason: string, remedy: string, detail: string | null, fault: boolean,
/**
 * The pause to end, if the obstacle is a pause of mail.
 */
pause?: PausedMail | null, };

export type Outage = { transport: number, since: UtcTime, failure: Failure, };

export type Page<T> = { items: Array<T>, next: string | null, };

export type PausedMail = { tenant: string | null, };

export type PauseTarget = {
/**
 * The subscriber
 */
subscriber: string,
/**
 * Only this event type of it
 */
type: string | null,
/**
 * Only this tenant of it
 */
tenant: string | null, };

export type Pause<T> = { paused: boolean,
/**
 * What the change has not done.
 */
notes?: Array<string>, } & T;

export type PurgedJob = { id: string, audit: Array<AuditEntry>, };

export type Recipient = {
/**
 * It is null if the job's data is sealed or has been dropped.
 */
address: string | null, state: string, };

export type Schedule = { name: string, cron: string | null, zone: string | null, everySeconds: number | null, missed: string, type: string, key: string, paused: boolean, lastTick: UtcTime | null, nextTick: UtcTime | null, declared: boolean, };

export type SetAside = { id: string, reason: string, key: string | null, type: string | null, insertedAt: UtcTime | null, holdsKey: boolean, };

export type Stats = { readOnly: boolean, subscribers: Array<Subscriber>,
/**
 * It is null if there is no bus.
 */
intake: Intake | null, timerWaits: Array<Wait>, mail: MailQueue | null, otherMail: Array<MailQueue>,
/**
 * Counting stops here, so a count that equals this may stand for more.
 */
countLimit: number, };

export type Subscriber = { id: string, pending: number, due: number, retrying: number, running: number, held: number, dead: number, completed: number, cancelled: number, oldestDueSeconds: number | null, waits: Array<Wait>, paused: boolean, pausedTypes: Array<string>, removed: boolean, awaitsReplay: boolean, generation: number, workers: number, programs: Array<string>, servedAt: UtcTime | null, completedPerSecond: number, failedPerSecond: number, eventTypes: Array<string>, unknownTypes: Array<string>, rateLimit: string | null, tenantRateLimit: string | null, tenants: Array<Tenant>, };

export type Tenant = { tenant: string, pending: number, partial: boolean, paused: boolean, pausedUntil: UtcTime | null, rateLimit: string | null, };

export type TimerChange = { "outcome": "fired" } | { "outcome": "cancelled" } | { "outcome": "too_late" };

export type Timer = { name: string, key: string, type: string, dueAt: UtcTime, setAt: UtcTime, setBy: string | null, };

export type UtcTime = string;

export type Wait = { ageSeconds: number, kind: string, id: string, since: UtcTime, until: UtcTime | null, reason: string, remedy: string, detail: string | null, fault: boolean,
/**
 * The pause to end, if the obstacle is a pause of mail.
 */
pause?: PausedMail | null, };

export type WithObstacles<T> = { obstacles: Array<Obstacle>, } & T;

export type Answers = {
  "stats": Stats,
  "deliveries": Page<Delivery>,
  "dead": DeadLetterGroups,
  "events": Page<ListedEvent>,
  "event": FullEvent,
  "why": Explanation,
  "timers": Page<Timer>,
  "schedules": Page<Schedule>,
  "repair": Changed,
  "pause": Pause<PauseTarget>,
  "resume": Pause<PauseTarget>,
  "timer/fire": TimerChange,
  "timer/cancel": TimerChange,
  "schedule": Schedule,
  "mail/jobs": Page<Job>,
  "mail/job": ExplainedJob,
  "mail/pause": Pause<MailPauseTarget>,
  "mail/resume": Pause<MailPauseTarget>,
  "mail/resolve": ExplainedJob,
  "mail/cancel": ExplainedJob,
  "mail/run_now": ExplainedJob,
  "mail/repair": MailChanged,
};
