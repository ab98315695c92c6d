import { Topic } from "../threads/topic.ts";
import type { Settings } from "./parameters.ts";
import type { TlsOptions } from "./tls.ts";

/** Asked of the main thread. It answers once every worker has the new values. */
export const changeSettings = new Topic<Partial<Settings>, void>("settings.change");
export const settingsChanged = new Topic<Partial<Settings>, void>("settings.changed");
/** For the links that are made from now on. */
export const backendCertificatesChanged = new Topic<TlsOptions, void>("certificates.backend");
