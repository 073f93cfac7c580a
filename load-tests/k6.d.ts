// The part of k6's API that the scenarios use.

declare const __ENV: Record<string, string | undefined>;
declare const console: { error(message: string): void };
declare function open(path: string, mode: "b"): ArrayBuffer;

declare module "k6" {
  export function sleep(seconds: number): void;
}

declare module "k6/http" {
  type Params = {
    headers?: Record<string, string>;
    tags?: Record<string, string>;
    timeout?: string;
  };
  type Response = {
    status: number;
    headers: Record<string, string>;
    body: unknown;
    json(): unknown;
  };
  const http: {
    get(url: string, params: Params): Response;
    post(url: string, body: ArrayBuffer, params: Params): Response;
  };
  export default http;
}

declare module "k6/metrics" {
  export class Counter {
    constructor(name: string);
    add(value: number): void;
  }
  export class Trend {
    constructor(name: string, isTime: boolean);
    add(value: number): void;
  }
}
