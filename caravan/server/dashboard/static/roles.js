// A model's prefill replicas are counted apart from the targets that take its requests.

export const shownRole = (replica) => (replica.prefills_only ? "prefill" : replica.role);
export const nounOf = (role) => (role === "prefill" ? "prefill replica" : role);
