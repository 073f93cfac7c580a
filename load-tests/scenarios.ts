// Load for a running proofd. README.md has the settings.

import { sleep } from "k6";
import http from "k6/http";
import { Counter, Trend } from "k6/metrics";

type Job = {
  status: string;
  proof: string | null;
  timings: { queued_ms: number; prove_ms: number; total_ms: number };
};

function setting(name: string, fallback?: string): string {
  const value = __ENV[name]?.trim() || fallback;
  if (value === undefined) throw new Error(`${name} is not set`);
  return value;
}

function positive(name: string, fallback?: string): number {
  const value = Number(setting(name, fallback));
  if (!(value > 0)) throw new Error(`${name} is not a number above zero`);
  return value;
}

const url = setting("PROOFD_URL", "http://127.0.0.1:9830").replace(/\/$/, "");
const headers = { Authorization: `Bearer ${setting("PROOFD_TOKEN", "").split(",")[0]}` };
const patience = positive("PATIENCE", "1800");
const scenario = setting("SCENARIO");
const bodies = {
  request: open(setting("REQUEST"), "b"),
  post: scenario === "post_amid_porep" ? open(setting("POST"), "b") : undefined,
};

/** Arrivals at a share of what the service can prove. */
function arrivals(share: number, seconds: string, exec = "request") {
  return {
    executor: "constant-arrival-rate",
    exec,
    rate: 1,
    timeUnit: `${Math.ceil((1000 * positive("PROOF_SECONDS")) / share)}ms`,
    duration: `${positive("SECONDS", seconds)}s`,
    preAllocatedVUs: 4,
    maxVUs: 1000,
    gracefulStop: `${patience + 120}s`,
  };
}

/** Every job at once. */
function atOnce(jobs: number) {
  const maxDuration = `${patience + 120}s`;
  return { executor: "per-vu-iterations", exec: "request", vus: jobs, maxDuration };
}

const plans: Record<string, () => Record<string, object>> = {
  steady: () => ({ request: arrivals(0.8, "300") }),
  burst: () => ({ request: atOnce(Math.ceil(10 * positive("CAPACITY"))) }),
  post_amid_porep: () => ({
    request: arrivals(1.2, "300"),
    post: { ...arrivals(1, "300", "post"), timeUnit: "30s" },
  }),
  soak: () => ({ request: arrivals(0.8, "28800") }),
};
if (!(scenario in plans)) throw new Error(`SCENARIO is not one of ${Object.keys(plans)}`);

export const options = {
  scenarios: plans[scenario](),
  summaryTrendStats: ["med", "p(95)", "max"],
  thresholds: {
    proved: ["count>0"],
    lost: ["count==0"],
    ...(bodies.post && {
      "refused{scenario:post}": ["count==0"],
      "total_time{scenario:post}": [`max<${1000 * positive("POST_SECONDS", "2")}`],
    }),
  },
};

const [proved, refused, lost] = ["proved", "refused", "lost"].map((name) => new Counter(name));
const [queueTime, provingTime, totalTime] = ["queue_time", "proving_time", "total_time"].map(
  (name) => new Trend(name, true),
);

/** The job once it has ended, through any restart of the service, unless it vanishes or is late. */
function ended(location: string): Job | undefined {
  const end = Date.now() + 1000 * patience;
  while (Date.now() < end) {
    const answer = http.get(`${url}${location}?wait=30`, { headers, tags: { name: "job" } });
    if (answer.status === 404) return undefined;
    if (answer.status !== 200) {
      sleep(1);
      continue;
    }
    const job = answer.json() as Job;
    if (!["queued", "running"].includes(job.status)) return job;
  }
  return undefined;
}

function prove(body: ArrayBuffer): void {
  const answer = http.post(`${url}/proofs`, body, { headers, timeout: `${patience}s` });
  if ([429, 503].includes(answer.status) && answer.headers["Retry-After"]) {
    refused.add(1);
    return;
  }
  const job = answer.status === 202 ? ended(answer.headers.Location) : undefined;
  if (!job?.proof) {
    lost.add(1);
    console.error(JSON.stringify({ status: answer.status, answer: answer.body, job }));
    return;
  }
  proved.add(1);
  queueTime.add(job.timings.queued_ms);
  provingTime.add(job.timings.prove_ms);
  totalTime.add(job.timings.total_ms);
}

export function request(): void {
  prove(bodies.request);
}

export function post(): void {
  if (bodies.post) prove(bodies.post);
}
